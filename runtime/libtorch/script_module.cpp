#include "libtorch/script_module.hpp"

#include <torch/csrc/jit/api/module.h>

#include "pipeline/entries/module.hpp"
#include "pipeline/load/unmatched.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

using c10::IValue;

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

Value value_of_attribute(const IValue& attribute, const std::string& name) {
  const auto all = [&](auto out, const auto& items) {
    for (const IValue& item : items) out.push_back(value_of_attribute(item, name));
    return out;
  };
  if (attribute.isNone()) return {};
  if (attribute.isBool()) return attribute.toBool();
  if (attribute.isInt()) return attribute.toInt();
  if (attribute.isDouble()) return attribute.toDouble();
  if (attribute.isString()) return attribute.toStringRef();
  if (attribute.isTensor()) return attribute.toTensor();
  if (attribute.isList()) return all(List(), attribute.toListRef());
  if (attribute.isTuple()) return all(Tuple(), attribute.toTupleRef().elements());
  const std::optional<c10::TypeKind> keys =
      attribute.isGenericDict() ? std::optional(attribute.toGenericDict().keyType()->kind())
                                : std::nullopt;
  if (keys != c10::TypeKind::StringType && keys != c10::TypeKind::IntType)
    raise({.code = Code::unsupported,
           .path = {name},
           .message = "is an attribute of the type " + attribute.type()->str() +
                      ", which cannot be saved"});
  Map entries;
  for (const auto& entry : attribute.toGenericDict())
    entries.insert(entry.key().isInt() ? Key(entry.key().toInt()) : Key(entry.key().toStringRef()),
                   value_of_attribute(entry.value(), name));
  return entries;
}

// Throws Error where the value is not of that type.
IValue attribute_of(const Value& value, const c10::TypePtr& type) {
  using enum c10::TypeKind;
  const c10::ArrayRef<c10::TypePtr> parts = type->containedTypes();
  switch (type->kind()) {
    case OptionalType:
      return value.is<None>()
                 ? IValue()
                 : attribute_of(value, type->expectRef<c10::OptionalType>().getElementType());
    case BoolType: return value.as<bool>();
    case IntType: return value.as<std::int64_t>();
    case FloatType: return value.as<double>();
    case StringType: return value.as<std::string>();
    case TensorType: return value.as<at::Tensor>();
    case ListType: {
      c10::impl::GenericList items(parts[0]);
      for (const Value& item : value.as<List>()) items.push_back(attribute_of(item, parts[0]));
      return items;
    }
    case DictType: {
      c10::impl::GenericDict entries(parts[0], parts[1]);
      for (const auto& [key, item] : value.as<Map>())
        entries.insert(attribute_of(key.is_name() ? Value(key.name()) : key.index(), parts[0]),
                       attribute_of(item, parts[1]));
      return entries;
    }
    case TupleType: {
      if (value.as<Tuple>().size() != parts.size()) break;
      std::vector<IValue> items;
      for (const Value& item : value.as<Tuple>())
        items.push_back(attribute_of(item, parts[items.size()]));
      return c10::ivalue::Tuple::createNamed(std::move(items), type);
    }
    default: break;
  }
  raise(mismatch(Code::wrong_type, {}, "is", to_string(value), type->str()));
}

class ScriptParticipant final : public ModuleParticipant {
 public:
  explicit ScriptParticipant(torch::jit::Module& module)
      : ModuleParticipant([&module] { return NamedTensors(module.named_parameters()); },
                          [&module] { return NamedTensors(module.named_buffers()); }),
        module_(module) {}

  Entry capture(const SaveOptions& options) override {
    Entry entry = ModuleParticipant::capture(options);
    Map attributes;
    for (const auto& [name, slot] : attribute_slots(module_))
      attributes.insert(name, value_of_attribute(slot.owner->getSlot(slot.number), name));
    put_script_attributes(std::get<Value>(entry).as<Map>(), std::move(attributes));
    return entry;
  }

  void plan(Entry& saved, Load& load) override {
    ModuleParticipant::plan(saved, load);
    Map attributes = saved_script_attributes(std::get<Value>(saved).as<Map>(), load);
    for (const auto& [name, slot] : attribute_slots(module_)) {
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

  torch::jit::Module& module_;
};

}  // namespace

std::shared_ptr<Participant> script_participant(torch::jit::Module& module) {
  return std::make_shared<ScriptParticipant>(module);
}

}  // namespace optstate::detail
