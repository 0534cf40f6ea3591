#include "pipeline/entries/module.hpp"

#include "state/renaming.hpp"

namespace optstate::detail {
namespace {

constexpr const char* kScriptAttributesKey = "optstate_script_attributes";

// An attribute of the OrderedDict.
const Map* map_beside(const Map& tensors, const char* name) {
  const Map* const beside = tensors.subclass ? tensors.subclass->state.get_if<Map>() : nullptr;
  const Value* const found = beside != nullptr ? beside->find(name) : nullptr;
  return found != nullptr ? found->get_if<Map>() : nullptr;
}

}  // namespace

Value saved_versions(const Map& tensors, const Load& load) {
  const Map* const metadata = map_beside(tensors, "_metadata");
  return metadata != nullptr ? renamed_parts(*metadata, load.renamer()) : Value();
}

void put_script_attributes(Map& tensors, Map attributes) {
  if (attributes.empty()) return;
  tensors.subclass =
      std::make_shared<const Object>(Object{"collections",
                                            "OrderedDict",
                                            Object::Form::call,
                                            {},
                                            Map{{kScriptAttributesKey, std::move(attributes)}}});
}

Map saved_script_attributes(const Map& tensors, const Load& load) {
  const Map* const attributes = map_beside(tensors, kScriptAttributesKey);
  return attributes != nullptr ? rename(*attributes, load.options.renames) : Map();
}

NamedTensors ModuleParticipant::tensors() const {
  NamedTensors all = parameters_();
  std::ranges::move(buffers_().items, std::back_inserter(all.items));
  return all;
}

Description ModuleParticipant::describe() {
  return {.role = Role::module, .tensors = [this] { return tensors(); }, .parameters = parameters_};
}

Entry ModuleParticipant::capture(const SaveOptions& /*options*/) {
  Map saved;
  const NamedTensors named = tensors();
  for (const auto& [name, tensor] : named.items) {
    if (tensor.defined() && !saved.insert(name, tensor)) {
      raise({.code = Code::ambiguous, .path = {name}, .message = "two tensors have this name"});
    }
  }
  return saved;
}

std::vector<at::Tensor> ModuleParticipant::hold_steady() {
  std::vector<at::Tensor> frozen;
  const NamedTensors parameters = parameters_();
  for (const auto& [name, tensor] : parameters.items) {
    if (tensor.defined() && !tensor.requires_grad()) frozen.push_back(tensor);
  }
  return frozen;
}

void ModuleParticipant::plan(Entry& saved, Load& load) {
  plan_module(std::get<Value>(saved).as<Map>(), tensors(), {}, load);
}

}  // namespace optstate::detail
