#include "python/binding/entry.hpp"

#include <ATen/ops/empty.h>
#include <pybind11/stl.h>

#include "pipeline/entries/module.hpp"
#include "pipeline/entries/state.hpp"
#include "python/binding/results.hpp"
#include "python/binding/schemas.hpp"
#include "state/renaming.hpp"
#include "state/walk.hpp"

namespace optstate::python {
namespace {

using detail::Role;
using detail::Trail;
using Names = std::vector<std::string>;

// With the GIL, and with Python's exceptions in a form that the engine can send to other ranks.
template <class Step>
auto forwarding(const Step& step) {
  return with_gil([&] {
    try {
      return step();
    } catch (const py::error_already_set& error) {
      pass_on_signal(error);
      throw_as_engine_error(error);
    }
  });
}

// For the object's own loading code, any exception of which fails the load.
template <class Step>
auto asking_object(const char* failure, const Step& step) {
  return with_gil([&] {
    try {
      return step();
    } catch (const py::error_already_set& error) {
      pass_on_signal(error);
      detail::fail(Code::bad_value, failure, std::string(py::repr(error.value())));
    }
  });
}

std::vector<at::Tensor> tensors_in(py::handle iterable) {
  std::vector<at::Tensor> tensors;
  for (const py::handle tensor : iterable) tensors.push_back(tensor_of(tensor));
  return tensors;
}

NamedTensors named_tensors_in(const py::dict& by_name) {
  NamedTensors tensors;
  for (const auto& [name, tensor] : by_name)
    tensors.items.emplace_back(name.cast<std::string>(), tensor_of(tensor));
  return tensors;
}

// The protocol's Saved, which borrows `items`. Those may be null.
py::object outline_of(const Map* items, const detail::Renamer& renamed = detail::Renamer({}),
                      const Value& versions = {}) {
  py::dict keys;
  for (std::size_t i = 0; items != nullptr && i < items->size(); ++i)
    keys[object_of(renamed(detail::key_text(items->begin()[i].first)), {})] = i;
  const auto outline = [items, keys](const py::object& key) {
    Value value = items->begin()[keys[key].cast<std::size_t>()].second;
    detail::replace_tensors(value, [](const Value& tensor) {
      const detail::TensorInfo info = *detail::info_of(tensor);
      return at::empty(info.shape, at::dtype(info.dtype).device(at::kMeta));
    });
    return object_of(value, Trail(key.cast<std::string>()));
  };
  return package().saved(py::list(keys), py::cpp_function(outline), object_of(versions, {}));
}

void read_optimizer(const py::object& layout, detail::DictOptimizer& optimizer,
                    Names& former_kinds) {
  const py::list params = layout.attr("params");
  for (const py::handle names : layout.attr("names")) {
    detail::DictOptimizer::ParamNames own;
    for (const py::handle name : py::tuple(py::reinterpret_borrow<py::object>(names)))
      own.push_back(name.cast<std::string>());
    optimizer.add_param(std::move(own), tensor_of(params[optimizer.live().params.size()]));
  }
  for (const py::handle members : layout.attr("members"))
    optimizer.add_group(members.cast<std::vector<std::size_t>>());
  for (const py::handle kind : layout.attr("former_kinds"))
    former_kinds.push_back(kind.cast<std::string>());
  const py::object inner = layout.attr("inner");
  if (!inner.is_none())
    read_optimizer(inner,
                   optimizer.add_inner(schema_of_kind(inner.attr("kind")),
                                       layout.attr("shares_state").cast<bool>()),
                   former_kinds);
}

detail::OptimizerPlan optimizer_plan_of(const py::object& plan, const detail::LiveOptimizer& live) {
  detail::OptimizerPlan out{
      .options = value_of(plan.attr("options"), Trail("param_groups")).as<List>(),
      .wide = value_of(plan.attr("wide"), Trail("global")).as<Map>(),
      .required_options = plan.attr("required_options").cast<Names>(),
      .loads_itself = plan.attr("loads_itself").cast<bool>()};
  for (const py::handle state : plan.attr("states")) {
    const Trail name(live.params.at(out.states.size()).names.front());
    out.states.push_back(state.is_none() ? Map() : std::move(value_of(state, name).as<Map>()));
  }
  if (!plan.attr("edit").is_none())
    out.edit = [edit = share(plan.attr("edit"))](detail::StateTable& state) {
      forwarding([&] { edit_in_python(state, *edit); });
    };
  if (!plan.attr("inner").is_none())
    out.inner =
        std::make_shared<detail::OptimizerPlan>(optimizer_plan_of(plan.attr("inner"), live));
  return out;
}

}  // namespace

PythonEntry::~PythonEntry() {
  for (at::Tensor& tensor : captured_) {
    detail::prefetch(detail::ahead_of(tensor, captured_, 2 * detail::kLookAhead));
    tensor.reset();
  }
}

detail::Description PythonEntry::describe() {
  return forwarding([&] { return description_of((entry_ = make_()).attr("describe")()); });
}

detail::Description PythonEntry::glance() {
  return forwarding([&] { return description_of((entry_ = make_()).attr("glance")()); });
}

detail::Description PythonEntry::take_names(const std::vector<Names>& names) {
  return forwarding([&] { return description_of(entry_.attr("take_names")(names)); });
}

detail::Description PythonEntry::description_of(const py::object& about) {
  role_ = about.attr("role").cast<Role>();
  tensors_ = named_tensors_in(about.attr("tensors"));
  optimizer_.reset();
  captured_.clear();
  detail::Description out{
      .role = role_,
      .tensors = [this] { return optimizer_ ? named_params(optimizer_->live()) : tensors_; },
      .parameters =
          [get = share(about.attr("parameters"))] {
            return forwarding([&] { return named_tensors_in((*get)()); });
          },
      .steps = about.attr("steps").cast<bool>(),
      .identity = about.attr("identity").cast<std::uintptr_t>(),
      .drives = about.attr("drives").cast<std::vector<std::uintptr_t>>(),
      .is_driven = about.attr("is_driven").cast<bool>(),
      .is_scheduled = about.attr("is_scheduled").cast<bool>(),
      .is_partial = about.attr("is_partial").cast<bool>(),
      .has_replicas = about.attr("has_replicas").cast<bool>(),
      .is_per_process = about.attr("is_per_process").cast<bool>(),
      .is_opaque = about.attr("is_opaque").cast<bool>()};
  for (const auto& [name, size, stride] :
       about.attr("mesh").cast<std::vector<std::tuple<std::string, int, int>>>())
    detail::add_dims(out.mesh, {{name, size, stride}});
  using Numbers = std::vector<std::int64_t>;
  for (const py::handle shard : about.attr("shards")) {
    const at::Tensor local = tensor_of(shard.attr("local"));
    out.shards[local.unsafeGetTensorImpl()] = {
        local,
        {shard.attr("shape").cast<Numbers>(), shard.attr("offsets").cast<Numbers>()},
        tensor_of(shard.attr("whole"))};
  }
  if (!about.attr("layout").is_none()) read_layout(about.attr("layout"), out);
  return out;
}

void PythonEntry::read_layout(const py::object& layout, detail::Description& out) {
  read_optimizer(layout, optimizer_.emplace(schema_of_kind(layout.attr("kind"))), out.former_kinds);
  optimizer_->describe(out);
}

detail::StateTable PythonEntry::table_of(py::handle captured) {
  if (!py::isinstance<py::tuple>(captured)) return state_of_envelope(captured);
  const auto [options, states] = captured.cast<std::pair<py::list, py::list>>();
  const detail::LiveOptimizer& live = optimizer_->live();
  detail::StateTable table;
  table.reserve(live.params.size(), live.rules().state.fields.size());
  captured_.reserve(live.params.size() * live.rules().state.fields.size());
  for (const detail::LiveOptimizer::Param& param : live.params) {
    const std::size_t row = table.add_row(param.names.front());
    prefetch_states_after(states, row);
    if (!states[row].is_none()) read_row(states[row], table, row);
    for (const Value& cell : table.values(row)) {
      if (const auto* tensor = cell.get_if<at::Tensor>()) captured_.push_back(*tensor);
    }
  }
  for (std::size_t i = 0; i < live.groups.size(); ++i)
    table.groups.push_back(
        {live.groups[i].members, value_of(options[i], Trail("param_groups") / i).as<Map>()});
  return table;
}

void PythonEntry::set_rank_count(const Ranks* ranks) {
  if (ranks != nullptr) with_gil([&] { entry_.attr("rank_count") = ranks->size(); });
}

detail::Entry PythonEntry::capture(const SaveOptions& options) {
  set_rank_count(options.ranks);
  if (!optimizer_) return forwarding([&] { return value_of(entry_.attr("capture")(), {}); });
  return optimizer_->checked(forwarding([&] { return table_of(entry_.attr("capture")()); }),
                             options);
}

Map PythonEntry::attributes() {
  return forwarding([&] { return value_of(entry_.attr("attributes")(), {}).as<Map>(); });
}

std::vector<at::Tensor> PythonEntry::hold_steady() {
  return forwarding([&] { return tensors_in(entry_.attr("hold_steady")()); });
}

void PythonEntry::plan(detail::Entry& saved, detail::Load& load) {
  set_rank_count(load.options.ranks);
  if (role_ == Role::optimizer) {
    plan_optimizer(std::get<detail::StateTable>(saved), load);
  } else if (role_ == Role::module) {
    plan_module(std::get<Value>(saved).as<Map>(), load);
  } else {
    plan_state(std::get<Value>(saved), load);
  }
  if (!load.wants_data()) return;
  load.has_entries_to_apply = true;
  // A value that Python cannot have is refused before anything changes.
  forwarding([&] { ready_ = object_of(given_, {}); });
}

void PythonEntry::plan_module(Map& saved, detail::Load& load) {
  const detail::ModulePlan wanted = forwarding([&] {
    const py::object plan =
        entry_.attr("plan")(outline_of(&saved, load.renamer(), saved_versions(saved, load)));
    const auto names = [&](const char* field) {
      return plan.attr(field).cast<std::set<std::string>>();
    };
    return detail::ModulePlan{names("own"),
                              names("any_shape"),
                              plan.attr("migrating").cast<Names>(),
                              names("left_out"),
                              problems_in(plan.attr("base_differences")),
                              plan.attr("only_in_saved_base").cast<Names>(),
                              plan.attr("hint").cast<std::string>()};
  });
  given_ = detail::plan_module(saved, tensors_, wanted, load);
  script_attributes_ = saved_script_attributes(saved, load);
  if (script_attributes_.empty() || !load.wants_data()) return;
  load.read_now(LoadMode::direct, [&](const detail::TensorReplacer& read) {
    detail::replace_tensors(script_attributes_, read);
  });
}

void PythonEntry::plan_optimizer(detail::StateTable& saved, detail::Load& load) {
  const detail::OptimizerPlan wanted = forwarding([&] {
    return optimizer_plan_of(entry_.attr("plan")(outline_of(nullptr)), optimizer_->live());
  });
  given_ = optimizer_->plan(saved, wanted, load);
}

void PythonEntry::plan_state(const Value& saved, detail::Load& load) {
  const detail::StatePlan wanted = forwarding([&] {
    const py::object plan = entry_.attr("plan")(outline_of(saved.get_if<Map>()));
    return detail::StatePlan{plan.attr("is_readable").cast<bool>()
                                 ? std::optional(value_of(plan.attr("live"), {}))
                                 : std::nullopt,
                             plan.attr("takes_new_keys").cast<bool>(),
                             plan.attr("class_name").cast<std::string>(),
                             plan.attr("replaces_tensors").cast<bool>(),
                             tensors_in(plan.attr("shared")),
                             tensors_in(plan.attr("kept")),
                             tensors_in(plan.attr("weights")),
                             tensors_in(plan.attr("optimizer_state")),
                             tensors_in(plan.attr("unshared"))};
  });
  given_ = detail::plan_state(saved, wanted, load);
}

void PythonEntry::apply(const Map& attributes) {
  asking_object("refused its state: ", [&] {
    const py::object state = ready_ ? std::move(ready_) : object_of(given_, {});
    entry_.attr("apply")(state,
                         object_of(role_ == Role::module ? script_attributes_ : attributes, {}));
  });
}

std::optional<detail::Evidence> PythonEntry::confirm() {
  return asking_object("cannot be read back: ", [&]() -> std::optional<detail::Evidence> {
    const py::object shown = entry_.attr("confirm")();
    if (shown.is_none()) return std::nullopt;
    return detail::Evidence{value_of(shown.attr("given"), {}), value_of(shown.attr("found"), {}),
                            shown.attr("has_hooks").cast<bool>()};
  });
}

void PythonEntry::undo() {
  asking_object("refused its old state, and may be partly loaded: ",
                [&] { entry_.attr("undo")(); });
}

void PythonEntry::finish(const LoadReport& /*report*/) {
  with_gil([&] { entry_.attr("finish")(); });
}

detail::Participant::Remarks PythonEntry::take_remarks() {
  return forwarding([&] {
    const py::object said = entry_.attr("take_remarks")();
    return Remarks{said.attr("notes").cast<Names>(),   said.attr("warnings").cast<Names>(),
                   said.attr("missing").cast<Names>(), said.attr("unexpected").cast<Names>(),
                   problems_in(said.attr("problems")), problems_in(said.attr("changes"))};
  });
}

}  // namespace optstate::python
