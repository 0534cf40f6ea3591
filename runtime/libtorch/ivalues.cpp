#include "libtorch/ivalues.hpp"

#include <ATen/core/jit_type.h>

#include "state/failure.hpp"

namespace optstate::detail {

using c10::IValue;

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
    case TensorType: return value.is<None>() ? at::Tensor() : value.as<at::Tensor>();
    case NoneType:
      if (value.is<None>()) return {};
      break;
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

}  // namespace optstate::detail
