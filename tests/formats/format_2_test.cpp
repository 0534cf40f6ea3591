// The manifest by columns, and the choice of a format.
#include "device/transfer.hpp"
#include "formats/native/header.hpp"
#include "formats/registry.hpp"
#include "state/walk.hpp"
#include "support/support.hpp"

namespace optstate::test {
namespace {

StateDict after_a_file(const StateDict& state, const std::filesystem::path& path) {
  detail::writer_for(detail::Format::native, path, {{"", detail::table_of(state)}})({});
  detail::Entry read = detail::open_checkpoint(path).document.at("");
  detail::replace_tensors(
      read, [](const Value& tensor) { return detail::fetch_now(tensor, /*verify=*/true, 1); });
  return state_dict_of(std::get<detail::StateTable>(read));
}

TEST_CASE("rows keep their own keys, order and types when columns are ragged or mixed") {
  const TempDir dir;
  Map ordered{{"step", 1}};
  ordered.subclass =
      std::make_shared<Object>(Object{"collections", "OrderedDict", Object::Form::call});
  const StateDict state{
      .kind = "ragged",
      .params = {{"a",
                  {{{"step", 1}, {"m", torch::rand({2})}},
                   {"tied"},
                   std::vector<std::int64_t>{2},
                   at::kFloat}},
                 {"none", {}},
                 {"", {{{"m", torch::rand({})}, {"step", 2}}}},
                 {"b", {{{"step", 2.5}, {"m", torch::ones({1}, at::kLong)}}}},
                 {"c", {{{"step", None()}, {"m", torch::ones({1}, at::kComplexFloat)}}}},
                 {"d", {{{7, List{1, 2}}, {"7", Tuple{0.5, 1.5}}}}},
                 {"e", {ordered}}},
      .groups = {{{"b", "a"}, {{"lr", 0.5}}}, {{}, {}}}};
  const StateDict read = after_a_file(state, dir / "run");
  CHECK(format_tree(read) == format_tree(state));
  for (const auto& [name, param] : state.params) {
    INFO(name);
    CHECK(read.params.at(name).state == param.state);
    CHECK(read.params.at(name).aliases == param.aliases);
    CHECK(read.params.at(name).shape == param.shape);
  }
  CHECK(read.params.at("").state.begin()->first == Key("m"));
  CHECK(read.params.at("e").state.subclass->name == "OrderedDict");
}

TEST_CASE("a parameter costs the manifest its name and a few numbers") {
  const TempDir dir;
  std::vector<std::pair<std::string, std::vector<std::int64_t>>> shapes;
  for (int i = 1000; i < 2000; ++i)
    shapes.emplace_back(std::to_string(i), std::vector<std::int64_t>{4});
  const Trainer trainer(make_params(shapes), 1);
  save(dir / "run", trainer.handle);
  detail::Header header;
  read_file(dir / "run").copy(reinterpret_cast<char*>(&header), sizeof header);
  CHECK(header.format_version == 2);
  CHECK(header.manifest_size < 1000 * 56);
}

TEST_CASE("save() writes any format on request, and replaces a DCP checkpoint whole") {
  const TempDir dir;
  const FileFormat asked = GENERATE(FileFormat::dcp, FileFormat::torch, FileFormat::optstate);
  Trainer source(small_params(), 1);
  const std::filesystem::path path = dir / "run.safetensors";
  save(path, source.handle, {.format = asked});
  const Value first = frozen(source.handle);
  train(source.optimizer, source.params, 1, 2);
  const Progress cancel = [](std::uint64_t, std::uint64_t) { return false; };
  CHECK(error_of([&] {
          save(path, source.handle, {.progress = cancel, .format = asked});
        }).code() == Code::cancelled);
  Trainer target(reversed_copy(source.params));
  load(path, target.handle);
  CHECK(frozen(target.handle) == first);

  save_async(path, source.handle, {.format = asked}).wait();
  CHECK(detail::open_checkpoint(path).format.name ==
        std::array{"", "optstate", "torch zip", "", "dcp"}.at(static_cast<std::size_t>(asked)));
  load(path, target.handle);
  CHECK(frozen(target.handle) == frozen(source.handle));
  if (asked != FileFormat::dcp) return;
  const auto is_data = [](const auto& file) { return file.path().extension() == ".distcp"; };
  CHECK(std::ranges::count_if(std::filesystem::directory_iterator(path), is_data) == 1);
}

TEST_CASE("a directory of checkpoints refuses another format") {
  const TempDir dir;
  Trainer trainer;
  Checkpoint checkpoint;
  checkpoint.add("optimizer", trainer.handle);
  CheckpointDirectory runs(dir / "runs");
  CHECK(error_of([&] { runs.save(1, checkpoint, {.format = FileFormat::dcp}); }).code() ==
        Code::usage);
  CHECK(runs.steps().empty());
}

}  // namespace
}  // namespace optstate::test
