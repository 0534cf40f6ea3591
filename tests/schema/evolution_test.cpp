// Edits a schema at random, and checks the verdict of --compat against real loads of old files.
#include <random>

#include "compat/compat.hpp"
#include "record_optimizer.hpp"

namespace optstate::test {
namespace {

constexpr const char* kBaseSchema = R"(include "optstate.fbs";
enum Mode : byte { one, two }
table Root (optimizer: "evolving", version: 1) { group: Group; state: State; block: long = 4; }
table Group {
  lr: double = 0.001 (check: "0 <= lr <= 10");
  on: bool = false;
  mode: Mode = one;
  limit: long = null;
  /*group*/
}
table State {
  step: long (counter);
  sum: optstate.Tensor;
  extra_sum: optstate.Tensor (when: "group.on");
  scales: optstate.Tensor (shape: "[ceil(param.numel / block)]", dtype: "float32");
  spare: double (optional);
  /*state*/
})";

struct Edit {
  const char* from;
  const char* to;
};

// No edit says whether it is safe: the loads decide.
constexpr auto kEdits = std::to_array<Edit>({
    {"0.001", "1e-3"},
    {"0.001", "0.002"},
    {"lr <= 10", "lr < 20"},
    {"lr <= 10", "lr < 10"},
    {"0 <= lr", "-1 < lr"},
    {"0 <= lr", "0 < lr"},
    {"one, two", "two, three, one"},
    {"one, two", "one"},
    {"long = null", "double = null"},
    {"long = null", "long = 3"},
    {"/*group*/", "added: double = 1;"},
    {"/*group*/", "needed: double;"},
    {"/*state*/", "count: long = 0;"},
    {"/*state*/", "more: optstate.Tensor;"},
    {"/*state*/", "more: optstate.Tensor (optional);"},
    {"/*state*/", "more: optstate.Tensor (backfill);"},
    {"  sum: optstate.Tensor;", "total: optstate.Tensor (was: \"sum\");"},
    {"  sum: optstate.Tensor;", "total: optstate.Tensor;"},
    {"  sum: optstate.Tensor;", "sum: optstate.Tensor (shape: \"any\");"},
    {"  sum: optstate.Tensor;", "sum: optstate.Tensor (dtype: \"float32\");"},
    {"step: long (counter);", "step: long;"},
    {"step: long (counter);", "step: string;"},
    {"step: long (counter);", ""},
    {"\"group.on\"", "\"group.on and param.ndim > 1\""},
    {"\"group.on\"", "\"group.on or param.ndim > 1\""},
    {"block: long = 4", "block: long = 8"},
    {"[ceil(param.numel / block)]", "[_]"},
    {"dtype: \"float32\");\n  spare", "dtype: \"float16 | float32\");\n  spare"},
    {"dtype: \"float32\");\n  spare", "dtype: \"float16\");\n  spare"},
    {"double (optional)", "double"},
    {"version: 1", "version: 2"},
    {"\"evolving\"", "\"other\""},
    {"version: 1", "version: 1, ordered"},
});

Named evolving_params() {
  Named params = make_params({{"matrix", {3, 4}}});
  params.push_back(make_params({{"vector", {9}}}, at::kDouble)[0]);
  return params;
}

// What the optimizer makes of a file, or nothing if it refuses it.
std::optional<Map> options_after_load(const Version& version, const std::filesystem::path& file) {
  const Named params = reversed_copy(evolving_params());
  RecordOptimizer optimizer(params, {});
  Keyed handle = keyed(optimizer, params, version.binding);
  try {
    load(file, handle);
  } catch (const Error&) {
    return std::nullopt;
  }
  return static_cast<RecordOptions&>(optimizer.param_groups()[0].options()).record;
}

TEST_CASE("the compat verdict agrees with real loads across versions") {
  const TempDir dir;
  const Version base(compile_schema(dir / "base.fbs", kBaseSchema).value());
  // Old files at the edges of what the old schema allows; the last leaves all to the defaults.
  const std::vector<Map> option_sets = {
      {{"lr", 0.0}, {"on", true}, {"mode", "two"}, {"limit", None()}},
      {{"lr", 10.0}, {"on", false}, {"mode", "one"}, {"limit", None()}},
      {}};
  for (std::size_t i = 0; i < option_sets.size(); ++i) {
    const Named params = evolving_params();
    RecordOptimizer optimizer(params, option_sets[i].empty() ? Map{{"on", false}} : option_sets[i]);
    Keyed handle = keyed(optimizer, params, base.binding);
    handle.init_state();
    static_cast<RecordOptions&>(optimizer.param_groups()[0].options()).record = option_sets[i];
    save(dir / std::to_string(i), handle);
  }

  std::mt19937 random(11);
  std::array<int, 2> verdicts{};
  for (std::size_t round = 0; round < 200; ++round) {
    std::string text = kBaseSchema;
    for (std::size_t i = 0; i < (round < kEdits.size() ? 1 : 2 + (random() % 2)); ++i) {
      const Edit& edit = kEdits.at(round < kEdits.size() ? round : random() % kEdits.size());
      if (const std::size_t at = text.find(edit.from); at != std::string::npos)
        text.replace(at, std::strlen(edit.from), edit.to);
    }
    CAPTURE(text);
    const Version next(compile_schema(dir / "next.fbs", text).value());
    codegen::Diagnostics changes;
    codegen::check_compatibility(base.model, next.model, changes);
    bool all_load_alike = true;
    for (std::size_t i = 0; i < option_sets.size(); ++i) {
      const Map before = options_after_load(base, dir / std::to_string(i)).value();
      const std::optional<Map> after = options_after_load(next, dir / std::to_string(i));
      all_load_alike = all_load_alike && after && after->at("lr") == before.at("lr");
    }
    CAPTURE(changes.render());
    REQUIRE(changes.empty() == all_load_alike);
    ++verdicts.at(all_load_alike ? 1 : 0);
  }
  CHECK(verdicts[0] > 30);
  CHECK(verdicts[1] > 30);
}

}  // namespace
}  // namespace optstate::test
