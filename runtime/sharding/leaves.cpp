#include "sharding/leaves.hpp"

#include <algorithm>

#include "optstate/detail/convert.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

constexpr const char* kOutlineKey = "optstate_outline";

template <class AnyObject, class Visit>
void for_each_child(AnyObject& object, const Visit& visit) {
  const auto visit_all = [&](const char* section, auto& items) {
    for (std::size_t i = 0; i < items.size(); ++i) visit(c10::str(section, i), items[i]);
  };
  visit_all("argument ", object.arguments);
  if (!object.state.template is<None>()) visit("state", object.state);
  visit_all("item ", object.items);
  visit_all("entry ", object.entries);
}

bool is_branch(const Value& value) {
  // A larger dict of plain values is data, such as a vocabulary, and would swell the manifest.
  constexpr std::size_t kMostPlainKeys = 1024;
  const Map* const map = value.get_if<Map>();
  if (map == nullptr) return !info_of(value) && holds_tensor(value);
  const auto has_twin = [&](const Map::value_type& item) {
    return !item.first.is_name() && map->contains(key_text(item.first));
  };
  return (map->size() <= kMostPlainKeys || holds_tensor(value)) &&
         std::ranges::none_of(*map, has_twin);
}

Value cut(const Value& value, const std::string& name, Map& leaves) {
  if (!is_branch(value)) {
    leaves.insert(name, value);
    return info_of(value).has_value();
  }
  Map children = children_of(value);
  for (auto& [key, child] : children) {
    if (!name.empty() || (key != Key(kDevicesKey) && key != Key(kViewsKey)))
      child = cut(child, name_of_child(name, key), leaves);
  }
  return with_children(value, std::move(children));
}

}  // namespace

Map leaves_of(const Value& tree) {
  Map leaves;
  Map outline{{kOutlineKey, cut(tree, "", leaves)}};
  leaves.subclass = std::make_shared<const Object>(
      Object{"collections", "OrderedDict", Object::Form::call, {}, std::move(outline)});
  return leaves;
}

const Value& outline_in(const Object& subclass) { return subclass.state.as<Map>().at(kOutlineKey); }

NamedTensors tensors_among(const Map& leaves) {
  NamedTensors tensors;
  for (const auto& [name, leaf] : leaves) {
    if (leaf.is<at::Tensor>()) tensors.items.emplace_back(name.name(), leaf.as<at::Tensor>());
  }
  return tensors;
}

Value filled(const Value& outline, const std::function<Value(const std::string&, bool)>& leaf,
             const std::string& name) {
  if (outline.is<bool>()) return leaf(name, outline.as<bool>());
  Map children = children_of(outline);
  for (auto& [key, child] : children) child = filled(child, leaf, name_of_child(name, key));
  return with_children(outline, std::move(children));
}

Map children_of(const Value& value) {
  if (value.is<Map>()) return value.as<Map>();
  Map children;
  if (const std::vector<Value>* items = items_of(value)) {
    for (const Value& item : *items) children.insert(children.size(), item);
  } else if (const auto* object = value.get_if<Object>()) {
    for_each_child(
        *object, [&](const std::string& key, const Value& child) { children.insert(key, child); });
  }
  return children;
}

Value with_children(const Value& like, Map children) {
  if (like.is<Map>()) {
    children.subclass = like.as<Map>().subclass;
    return children;
  }
  if (const auto* model = like.get_if<Object>()) {
    Object object = *model;
    for_each_child(object, [&](const std::string& key, Value& child) { child = children.at(key); });
    return object;
  }
  Value copy = like;
  for (auto& [key, child] : children) to_items(copy).at(key.index()) = std::move(child);
  return copy;
}

std::string name_of_child(const std::string& parent, const Key& key) {
  std::string segment;
  for (const char letter : key_text(key)) {
    if (letter == '/' || letter == '%') {
      segment += letter == '/' ? "%2F" : "%25";
    } else {
      segment += letter;
    }
  }
  return (parent.empty() ? "" : parent + "/") + (segment.empty() ? "%" : segment);
}

void add_missing(Value& into, const Value& more) {
  if (!into.is<Map>() || !more.is<Map>()) return;
  for (const auto& [key, value] : more.as<Map>()) {
    if (!into.as<Map>().insert(key, value)) add_missing(into.as<Map>().at(key), value);
  }
}

}  // namespace optstate::detail
