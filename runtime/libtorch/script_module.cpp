#include "libtorch/script_module.hpp"

#include <torch/csrc/jit/api/module.h>

#include "libtorch/ivalues.hpp"
#include "pipeline/entries/module.hpp"
#include "pipeline/load/unmatched.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

struct ScriptSlot {
  c10::intrusive_ptr<c10::ivalue::Object> owner;
  std::size_t number;
};

Dict<ScriptSlot> attribute_slots(const torch::jit::Module& root) {
  Dict<ScriptSlot> slots;
  for (const auto& [path, module] : root.named_modules()) {
    const c10::ClassTypePtr type = module.type();
    for (std::size_t i = 0; i < type->numAttributes(); ++i) {
      const std::string& name = type->getAttributeName(i);
      const c10::TypePtr& held = type->getAttribute(i);
      // The mode and the device are the trainer's to set.
      if (type->is_parameter(i) || type->is_buffer(i) || held->is_module() || name == "training" ||
          name == "_is_full_backward_hook" || held->kind() == c10::TypeKind::NoneType ||
          held->kind() == c10::TypeKind::DeviceObjType ||
          held->kind() == c10::TypeKind::FunctionType)
        continue;
      slots.insert(path.empty() ? name : c10::str(path, ".", name), {module._ivalue(), i});
    }
  }
  return slots;
}

class ScriptParticipant final : public ModuleParticipant {
 public:
  explicit ScriptParticipant(const Reach<torch::jit::Module>& module)
      : ModuleParticipant([module] { return NamedTensors(module().named_parameters()); },
                          [module] { return NamedTensors(module().named_buffers()); }),
        module_(module) {}

  Entry capture(const SaveOptions& options) override {
    Entry entry = ModuleParticipant::capture(options);
    Map attributes;
    for (const auto& [name, slot] : attribute_slots(module_()))
      attributes.insert(name, value_of_attribute(slot.owner->getSlot(slot.number), name));
    put_script_attributes(std::get<Value>(entry).as<Map>(), std::move(attributes));
    return entry;
  }

  void plan(Entry& saved, Load& load) override {
    ModuleParticipant::plan(saved, load);
    Map attributes = saved_script_attributes(std::get<Value>(saved).as<Map>(), load);
    for (const auto& [name, slot] : attribute_slots(module_())) {
      // A Python module's checkpoint has none.
      if (!attributes.contains(name))
        load.note(
            {.path = {name}, .message = "is an attribute that the file lacks, and stays as it is"});
      if (attributes.contains(name))
        load.attempt(Trail(name), [&, &name = name, &slot = slot] {
          stage_attribute(attributes.at(name), name, slot, load);
        });
      attributes.erase(name);
    }
    std::vector<std::string> unexpected;
    for (const auto& entry : attributes) unexpected.push_back(key_text(entry.first));
    report_unmatched({}, unexpected, {}, "the module", /*suggest=*/false, load);
  }

 private:
  static void stage_attribute(Value value, const std::string& name, const ScriptSlot& slot,
                              Load& load) {
    if (!load.wants_data() && holds_tensor(value)) return;
    follow_live_devices(value, value_of_attribute(slot.owner->getSlot(slot.number), name),
                        load.homes);
    if (holds_tensor(value))
      load.read_now(LoadMode::direct,
                    [&](const TensorReplacer& read) { replace_tensors(value, read); });
    load.commits.emplace_back(
        [slot, loaded = attribute_of(value, slot.owner->type()->getAttribute(slot.number))] {
          slot.owner->setSlot(slot.number, loaded);
        });
  }

  Reach<torch::jit::Module> module_;
};

}  // namespace

std::shared_ptr<Participant> script_participant(const Reach<torch::jit::Module>& module) {
  return std::make_shared<ScriptParticipant>(module);
}

}  // namespace optstate::detail
