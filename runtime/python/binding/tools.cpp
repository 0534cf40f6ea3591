// What the package's tools ask of the engine.
#include <pybind11/stl.h>

#include "formats/layouts/python_layout.hpp"
#include "pipeline/attributes.hpp"
#include "pipeline/load/load.hpp"
#include "pipeline/rehearsal.hpp"
#include "python/binding/run.hpp"
#include "python/binding/schemas.hpp"
#include "schema/flat.hpp"
#include "sharding/fingerprint.hpp"
#include "state/compare.hpp"

namespace optstate::python {
namespace {

using Keys = std::vector<std::string>;

py::dict flattened(py::handle envelope, py::handle kind, const Keys& option_keys, bool by_section) {
  detail::StateTable state =
      detail::from_python(value_of(envelope, {}, Subclasses::keep).as<Map>());
  const Schema schema = schema_of_kind(kind, option_keys);
  state.kind = schema.kind();
  py::dict out;
  for (const auto& [key, value] : detail::flatten_table(
           state, schema, by_section ? FlatLayout::by_section : FlatLayout::by_param))
    out[py::str(key)] = object_of(value, detail::Trail(key));
  return out;
}

// Returns the named state, once a dry run has shown that it fits the optimizer.
py::object unflattened(const py::dict& keys, py::handle run, py::handle kind,
                       const Keys& option_keys) {
  const Schema schema = schema_of_kind(kind, option_keys);
  const auto state_with = [&](Subclasses tensors) {
    Flat flat;
    for (const auto& [key, value] : keys) flat.insert(py::str(key), value_of(value, {}, tensors));
    return detail::unflatten_table(flat, schema);
  };
  detail::Document local{{detail::kRootEntry, state_with(Subclasses::unwrap)}};
  PythonRun(run).call([&](const detail::Run& lone) {
    return detail::load_document("cannot unflatten", [&] { return local; }, lone,
                                 detail::Selection::lone_optimizer,
                                 {.dry_run = true, .allow_casts = true});
  });
  return object_of(detail::to_python(state_with(Subclasses::keep)), {});
}

detail::Digests digests_in(py::handle texts) {
  detail::Digests digests;
  for (const auto& [name, text] : texts.cast<py::dict>())
    digests.insert(py::str(name), py::hash(text));
  return digests;
}

// `trainer` is a Rehearsed of _tools/rehearse.py.
class PythonTrainer final : public detail::Rehearsed {
 public:
  explicit PythonTrainer(py::object trainer) : trainer_(std::move(trainer)) {}

  void step() override { trainer_.attr("step")(); }
  void with_run(const std::function<void(const detail::Run&)>& action) override {
    const PythonRun held(trainer_.attr("run")());
    watching_signals([&] { action(held.run()); });
  }
  Surroundings surroundings() override {
    const auto [generators, with_state, others] =
        trainer_.attr("surroundings")().cast<std::tuple<py::dict, py::dict, py::dict>>();
    return {digests_in(generators), digests_in(with_state), digests_in(others)};
  }

 private:
  py::object trainer_;
};

}  // namespace

void bind_tools(py::module_& module) {
  module.def("flatten", flattened);
  module.def("unflatten", unflattened);
  module.def("fingerprint", [](py::handle value) {
    return detail::fingerprints({value_of(value, {})}, 0).front();
  });
  module.def("is_kept", [](py::handle given, py::handle found) {
    return detail::differences_from_given(value_of(given, {}), value_of(found, {})).empty();
  });
  module.def("validate", [](py::object make) {
    PythonEntry entry(std::move(make));
    entry.describe();
    entry.capture({});
    return object_of(detail::record_of_attributes(entry, /*is_collective=*/false), {});
  });
  module.def("rehearse", [](const py::function& build, int steps, const Ranks* ranks) {
    detail::rehearse_with(
        [&](bool rewind) { return std::make_unique<PythonTrainer>(build(rewind)); }, steps, ranks);
  });
}

}  // namespace optstate::python
