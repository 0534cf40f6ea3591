// A schema that compiles means what it says, on the schemas and edits that evolving_schemas.py
// writes.
#include <random>

#include "compat/compat.hpp"
#include "record_optimizer.hpp"

namespace optstate::test {
namespace {

// An optimizer with the schema's default options, and state only if it is asked for.
struct Fresh {
  Fresh(const Version& version, const Named& params)
      : optimizer(params, {}), handle(keyed(optimizer, params, version.binding)) {}

  RecordOptimizer optimizer;
  Keyed handle;
};

// Each option takes a value of its type, or is left to its default.
Map drawn_options(const codegen::Table& group, std::mt19937& random) {
  Map options;
  for (const codegen::Field& field : group.fields) {
    if (!field.is_scalar() || random() % 2 == 0) continue;
    if (field.type == detail::FieldType::boolean) options[field.name] = random() % 2 == 0;
    if (field.type == detail::FieldType::integer) options[field.name] = 1 + (random() % 4);
    if (field.type == detail::FieldType::dtype)
      options[field.name] = detail::dtype_object(at::kDouble);
  }
  return options;
}

TEST_CASE("random schemas create valid state that survives every format and every harmless edit",
          "[soak]") {
  const TempDir dir;
  const Named params =
      make_params({{"embed", {5, 2}}, {"bias", {3}}, {"scale", {}}, {"conv", {2, 1, 4}}});
  std::mt19937 random(30);
  std::map<std::string, int> tally;
  for (const auto& folder : std::filesystem::directory_iterator(OPTSTATE_RANDOM_DIR "/evolving")) {
    const std::string text = read_file(folder.path() / "base.fbs");
    CAPTURE(text);
    const Version base(compile_schema(dir / "base.fbs", text).value());
    for (int round = 0; round < 2; ++round) {
      Fresh source(base, params);
      Map& options =
          static_cast<RecordOptions&>(source.optimizer.param_groups()[0].options()).record;
      options = drawn_options(*base.model.optimizers[0].group, random);
      source.handle.load_state_dict(
          {.params = {{"embed", {}}, {"bias", {}}, {"scale", {}}, {"conv", {}}}});
      source.handle.init_state();
      const StateDict state = source.handle.state_dict();
      INFO(format_tree(state));
      REQUIRE(lines_of(validate(state, source.handle.schema(), params)).empty());
      for (const FileFormat format :
           {FileFormat::torch, FileFormat::safetensors, FileFormat::dcp, FileFormat::optstate}) {
        const std::filesystem::path file = dir / c10::str(static_cast<int>(format), "-", round);
        save(file, source.handle, {.format = format});
        Fresh target(base, params);
        load(file, target.handle, {.allow_missing = true});
        REQUIRE(frozen(target.handle) == frozen(state));
      }
    }
    for (const auto& edit : std::filesystem::directory_iterator(folder.path())) {
      const std::string edited = read_file(edit.path());
      std::optional<codegen::Model> model = compile_schema(dir / "next.fbs", edited);
      if (!model) continue;
      CAPTURE(edited);
      const Version next(*std::move(model));
      codegen::Diagnostics changes;
      codegen::check_compatibility(base.model, next.model, changes);
      ++tally[changes.empty() ? "harmless" : "breaking"];
      for (int round = 0; round < 2 && changes.empty(); ++round) {
        Fresh target(next, params);
        CHECK_NOTHROW(load(dir / c10::str(static_cast<int>(FileFormat::optstate), "-", round),
                           target.handle));
      }
    }
  }
  CHECK(tally["harmless"] > 100);
  CHECK(tally["breaking"] > 100);
}

}  // namespace
}  // namespace optstate::test
