#pragma once

#include "frontend/frontend.hpp"
#include "model/specs.hpp"
#include "support/support.hpp"

namespace optstate::test {

// An optimizer class for a schema that is known only at run time: it holds plain records.
template <class Base>
struct Holder : Base {
  explicit Holder(Map held) : record(std::move(held)) {}
  Map record;
};
using RecordOptions = Holder<torch::optim::OptimizerOptions>;
using RecordState = Holder<torch::optim::OptimizerParamState>;

struct RecordOptimizer : torch::optim::Optimizer {
  RecordOptimizer(const Named& params, const Map& options)
      : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(), nullptr) {
    param_groups_.emplace_back(tensors_of(params), std::make_unique<RecordOptions>(options));
  }
  at::Tensor step(LossClosure /*closure*/) override { return {}; }
  Map global;
};

class RecordAdapter : public detail::Adapter {
 public:
  explicit RecordAdapter(const detail::SchemaSpec& spec)
      : spec_(spec), schema_(detail::Access::make<Schema>(spec_)) {}
  const Schema& schema() const override { return schema_; }
  bool accepts(const torch::optim::Optimizer& /*optimizer*/) const override { return true; }
  bool holds_option(std::string_view /*name*/) const override { return true; }
  std::string_view requirement(std::string_view /*name*/) const override { return {}; }
  void read_options(const Options& options, detail::Record& out) const override {
    out = detail::Record(*spec_.group, static_cast<const RecordOptions&>(options).record);
  }
  void read_state(const State& state, detail::Record& out) const override {
    out = detail::Record(*spec_.state, static_cast<const RecordState&>(state).record);
  }
  void read_global(const torch::optim::Optimizer& optimizer, detail::Record& out) const override {
    if (spec_.global != nullptr)
      out = detail::Record(*spec_.global, static_cast<const RecordOptimizer&>(optimizer).global);
  }
  detail::Commit stage_options(Options& live, detail::Record& record) const override {
    record.extra = {};
    return detail::assignment(static_cast<RecordOptions&>(live).record,
                              std::move(record).by_name());
  }
  std::unique_ptr<State> make_state(detail::Record& record) const override {
    return std::make_unique<RecordState>(detail::Record(record).by_name());
  }
  detail::Commit stage_global(torch::optim::Optimizer& live,
                              detail::Record& record) const override {
    record.extra = {};
    return detail::assignment(static_cast<RecordOptimizer&>(live).global,
                              std::move(record).by_name());
  }

 private:
  detail::SchemaSpec spec_;
  Schema schema_;
};

struct Version {
  explicit Version(codegen::Model read)
      : model(std::move(read)),
        binding(detail::Access::make<Binding>(
            std::make_shared<RecordAdapter>(specs.of(model.optimizers[0])))) {}
  codegen::Model model;
  codegen::Specs specs;
  Binding binding;
};

inline std::optional<codegen::Model> compile_schema(const std::filesystem::path& file,
                                                    const std::string& text) {
  write_file(file, text);
  codegen::Diagnostics diagnostics;
  return codegen::read_schema(file, {OPTSTATE_SCHEMA_DIR}, diagnostics);
}

}  // namespace optstate::test
