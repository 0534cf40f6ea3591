#include "formats/torch/config_list.hpp"

#include "state/walk.hpp"

namespace optstate::detail {
namespace {

const Value* member_of_config(const Object& object, const char* name) {
  return object.state.is<Map>() ? object.state.as<Map>().find(name) : nullptr;
}

// Null for a dict, an interpolation or the mark of a missing value.
const Value* plain_item(const Value& item) {
  const Object* const node = item.get_if<Object>();
  if (node == nullptr) return items_of(item) != nullptr ? &item : nullptr;
  const Value* const value = member_of_config(*node, "_val");
  const auto* const text = value != nullptr ? value->get_if<std::string>() : nullptr;
  return text != nullptr && (*text == "???" || text->find("${") != std::string::npos) ? nullptr
                                                                                      : value;
}

}  // namespace

std::optional<Value> config_list(const Object& object) {
  const bool is_tuple = object.module == "omegaconf.tupleconfig";
  if (!is_tuple && object.module != "omegaconf.listconfig") return std::nullopt;
  const Value* const content = member_of_config(object, "_content");
  if (content == nullptr || items_of(*content) == nullptr) return std::nullopt;
  List items;
  for (const Value& item : *items_of(*content)) {
    const Value* const value = plain_item(item);
    if (value == nullptr) return std::nullopt;
    items.push_back(*value);
  }
  return is_tuple ? Value(Tuple(items.begin(), items.end())) : Value(std::move(items));
}

}  // namespace optstate::detail
