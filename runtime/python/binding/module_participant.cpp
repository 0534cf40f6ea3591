// Saving and loading a torch.nn.Module.

#include "pipeline/module_participant.hpp"

#include <ATen/ops/empty.h>

#include <map>

#include "pipeline/load/unmatched.hpp"
#include "python/binding/participants.hpp"
#include "state/pieces.hpp"
#include "state/renaming.hpp"
#include "state/walk.hpp"

namespace optstate::python {
namespace {

NamedTensors tensors_in(py::handle adapter) {
  NamedTensors tensors;
  for (const auto& [name, tensor] : adapter.attr("tensors").cast<py::dict>())
    tensors.items.emplace_back(name.cast<std::string>(), tensor_of(tensor));
  return tensors;
}

// The `_metadata` of a saved state_dict(), by each submodule's new name. None if it has none.
Value versions_in(const Map& saved, const detail::Renamer& renamed) {
  const Map* const attributes = saved.subclass ? saved.subclass->state.get_if<Map>() : nullptr;
  const Value* const metadata = attributes != nullptr ? attributes->find("_metadata") : nullptr;
  if (metadata == nullptr || !metadata->is<Map>()) return {};
  return detail::renamed_parts(metadata->as<Map>(), renamed);
}

class PythonModule final : public detail::Participant {
 public:
  explicit PythonModule(py::handle adapter)
      : adapter_(share(py::reinterpret_borrow<py::object>(adapter))),
        tensors_(tensors_in(adapter)) {}

  detail::Split split() const override { return detail::Split::by_tensor; }
  NamedTensors tensors() const override { return tensors_; }
  std::vector<at::Tensor> frozen_parameters() const override {
    return with_gil([&] {
      std::vector<at::Tensor> frozen;
      for (const py::handle param : adapter_->attr("frozen_parameters")())
        frozen.push_back(tensor_of(param));
      return frozen;
    });
  }

  detail::Entry capture(const SaveOptions& /*options*/) const override {
    return with_gil([&] { return value_of(adapter_->attr("state")(), {}); });
  }

  void stage(detail::Entry& saved, detail::Load& load) override {
    Map& state = std::get<Value>(saved).as<Map>();
    const detail::Renamer renamed(load.options.renames);
    List names;
    for (const auto& entry : state) names.emplace_back(renamed(detail::key_text(entry.first)));
    detail::ModuleLeeway leeway;
    NamedTensors wanted;
    const bool loads_itself = with_gil([&] {
      const py::object versions = object_of(versions_in(state, renamed), {});
      const py::object listed = object_of(names, {});
      wanted = match_base(versions, listed, load);
      match_parts(state, names, load);
      add_problems(load);
      const py::object migrating = adapter_->attr("plan")(versions, listed);
      for (const py::handle name : migrating) leeway.migrating.push_back(name.cast<std::string>());
      for (const py::handle name : adapter_->attr("of_any_shape"))
        leeway.any_shape.insert(name.cast<std::string>());
      return adapter_->attr("loads_itself").cast<bool>();
    });
    const std::size_t problems = load.problem_count();
    if (loads_itself) {
      stage_through_class(state, wanted, leeway, load);
    } else {
      detail::ModuleParticipant([&] { return wanted; }).stage(saved, load);
    }
    const auto hint =
        with_gil([&] { return adapter_->attr("frozen").attr("hint").cast<std::string>(); });
    if (load.problem_count() > problems && !hint.empty()) load.hint = hint;
    stage_script_attributes(state, load);
    if (!load.wants_data()) return;
    load.hooks.emplace_back([adapter = adapter_](const LoadReport&) {
      with_gil([&] { adapter->attr("frozen").attr("after_load")(); });
    });
  }

 private:
  // Returns the tensors that the file must have: all but the frozen ones that it left out.
  NamedTensors match_base(const py::object& versions, const py::object& names,
                          detail::Load& load) const {
    const py::object frozen = adapter_->attr("frozen");
    py::set any_shape;
    for (const auto& [name, tensor] : tensors_.items) {
      if (load.resizes.policy_for(tensor) != OptionPolicy::require_equal) any_shape.add(name);
    }
    std::vector<std::string> unexpected;
    for (const py::handle name :
         frozen.attr("match")(versions, names, any_shape, load.options.allow_casts))
      unexpected.push_back(name.cast<std::string>());
    detail::report_unmatched({}, unexpected, {}, "the module's base model", /*suggest=*/false,
                             load);
    NamedTensors wanted = tensors_;
    const py::object left_out = frozen.attr("left_out");
    std::erase_if(wanted.items, [&](const auto& item) { return left_out.contains(item.first); });
    return wanted;
  }

  void match_parts(const Map& state, const List& names, detail::Load& load) const {
    const py::object with_parts = adapter_->attr("with_parts");
    auto entry = state.begin();
    for (const Value& listed : names) {
      const auto& name = listed.as<std::string>();
      const Value& saved = (entry++)->second;
      if (!with_parts.contains(name)) continue;
      Value outline = saved;
      detail::replace_tensors(outline, [](const Value& tensor) {
        const detail::TensorInfo info = *detail::info_of(tensor);
        return at::empty(info.shape, at::dtype(info.dtype).device(at::kMeta));
      });
      load.attempt(detail::Trail(name),
                   [&] { adapter_->attr("match_parts")(name, object_of(outline, {})); });
    }
  }

  void add_problems(detail::Load& load) const {
    static const std::map<std::string, Code> kCodes = {{"wrong_type", Code::wrong_type},
                                                       {"wrong_shape", Code::wrong_shape},
                                                       {"wrong_dtype", Code::wrong_dtype}};
    for (const py::handle problem : adapter_->attr("problems")) {
      const auto [code, name, message] =
          problem.cast<std::tuple<std::string, std::string, std::string>>();
      load.add({.code = kCodes.at(code), .path = {name}, .message = message});
    }
  }

  // The class's own code does the copying, and takes only the shape that the tensor then has.
  static void fit_shape(const std::string& name, const at::Tensor& live, Value& value,
                        detail::Load& load) {
    load.resizes.stage(value, live, detail::Trail(name), load, /*leave_unfilled=*/true);
    if (load.resizes.policy_for(live) != OptionPolicy::keep_live || !load.wants_data()) return;
    const detail::Box box = detail::overlap_of(detail::info_of(value)->shape, live.sizes());
    Value part = detail::window(value, box);
    load.read_now(LoadMode::direct, [&](const detail::TensorReplacer& read) { part = read(part); });
    value = live.detach().clone();
    detail::view_of(value.as<at::Tensor>(), box).copy_(part.as<at::Tensor>());
  }

  void stage_script_attributes(const Map& state, detail::Load& load) const {
    Map attributes = detail::saved_script_attributes(state, load);
    if (attributes.empty() || !load.wants_data()) return;
    load.read_now(LoadMode::direct, [&](const detail::TensorReplacer& read) {
      detail::replace_tensors(attributes, read);
    });
    with_gil([&] {
      add_trial(load, share(adapter_->attr("attribute_trial")()),
                share(py::make_tuple(object_of(attributes, {}))));
    });
  }

  void stage_through_class(Map& saved, const NamedTensors& wanted,
                           const detail::ModuleLeeway& leeway, detail::Load& load) const {
    Map given;
    std::map<const void*, Value> by_tensor;
    detail::match_module(saved, wanted, leeway, load,
                         [&](const std::string& name, const at::Tensor& live, Value& value) {
                           if (live.is_meta())
                             detail::fail(Code::unsupported,
                                          "belongs on the meta device, which holds no data");
                           if (!leeway.any_shape.contains(name) && !leeway.is_migrating(name) &&
                               detail::info_of(value)->shape != live.sizes())
                             fit_shape(name, live, value, load);
                           given[name] = value;
                           by_tensor.emplace(live.unsafeGetTensorImpl(), value);
                         });
    // A tied tensor's other names must not bring its old values back.
    for (const auto& [name, tensor] : tensors_.items) {
      if (const auto tied = by_tensor.find(tensor.unsafeGetTensorImpl()); tied != by_tensor.end())
        given.insert(name, tied->second);
    }
    for (const auto& [key, value] : saved) {
      if (leeway.is_migrating(detail::key_text(key))) given.insert(key, value);
    }
    if (!load.wants_data()) return;
    load.read_now(LoadMode::direct, [&](const detail::TensorReplacer& read) {
      detail::replace_tensors(given, read);
    });
    add_trial(load, adapter_, with_gil([&] {
                return share(py::make_tuple(object_of(given, {}), load.options.allow_missing,
                                            load.options.allow_unexpected));
              }));
  }

  Shared adapter_;
  NamedTensors tensors_;
};

}  // namespace

std::unique_ptr<detail::Participant> module_participant(py::handle adapter) {
  return std::make_unique<PythonModule>(adapter);
}

}  // namespace optstate::python
