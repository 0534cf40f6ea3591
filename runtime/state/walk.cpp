#include "state/walk.hpp"

namespace optstate::detail {
namespace {

bool is_tensor(const Value& value) { return value.is<at::Tensor>() || value.is<Stored>(); }

void visit_items(const std::vector<Value>& items, const Trail& trail, const TensorVisitor& visit) {
  for (std::size_t i = 0; i < items.size(); ++i) visit_tensors(items[i], trail / i, visit);
}

void visit_object(const Object& object, const Trail& trail, const TensorVisitor& visit) {
  visit_items(object.arguments, trail, visit);
  visit_tensors(object.state, trail, visit);
  visit_items(object.items, trail, visit);
  visit_items(object.entries, trail, visit);
}

void visit_entries(const Map& entries, const Trail& trail, const TensorVisitor& visit) {
  for (const auto& [key, item] : entries) visit_tensors(item, trail / key, visit);
  if (entries.subclass) visit_object(*entries.subclass, trail, visit);
}

void replace_items(std::span<Value> items, const TensorReplacer& replace) {
  for (Value& item : items) replace_tensors(item, replace);
}

Object replaced(Object object, const TensorReplacer& replace) {
  replace_items(object.arguments, replace);
  replace_tensors(object.state, replace);
  replace_items(object.items, replace);
  replace_items(object.entries, replace);
  return object;
}

void replace_in_class(std::shared_ptr<const Object>& subclass, const TensorReplacer& replace) {
  if (subclass) subclass = std::make_shared<const Object>(replaced(*subclass, replace));
}

}  // namespace

const std::vector<Value>* items_of(const Value& value) {
  if (const auto* tuple = value.get_if<Tuple>()) return tuple;
  return value.get_if<List>();
}

std::string key_text(const Key& key) { return key.is_name() ? key.name() : to_string(key); }

void visit_tensors(const Value& value, const Trail& trail, const TensorVisitor& visit) {
  if (is_tensor(value)) {
    visit(trail, value);
  } else if (const auto* items = items_of(value)) {
    visit_items(*items, trail, visit);
  } else if (const auto* entries = value.get_if<Map>()) {
    visit_entries(*entries, trail, visit);
  } else if (const auto* object = value.get_if<Object>()) {
    visit_object(*object, trail, visit);
  }
}

void visit_tensors(const StateTable& state, const TensorVisitor& visit) {
  visit_entries(state.global, Trail("global"), visit);
  for (std::size_t i = 0; i < state.groups.size(); ++i) {
    visit_entries(state.groups[i].options, Trail("param_groups") / i, visit);
  }
  for (std::size_t row = 0; row < state.size(); ++row) {
    state.prefetch_after(row);
    const Trail param(state.name(row));
    const Cells cells = state.cells(row);
    for (std::size_t i = 0; i < cells.size(); ++i)
      visit_tensors(cells.value(i), param / cells.key(i), visit);
  }
  for (const auto& [row, details] : state.details) {
    if (details.subclass) visit_object(*details.subclass, Trail(state.name(row)), visit);
  }
}

void visit_tensors(const Entry& entry, const TensorVisitor& visit) {
  if (const auto* state = std::get_if<StateTable>(&entry)) {
    visit_tensors(*state, visit);
  } else {
    visit_tensors(std::get<Value>(entry), {}, visit);
  }
}

void visit_tensors(const Document& document, const TensorVisitor& visit) {
  for (const auto& entry : document) visit_tensors(entry.second, visit);
}

void replace_tensors(Value& value, const TensorReplacer& replace) {
  if (is_tensor(value)) {
    value = replace(value);
  } else if (auto* list = value.get_if<List>()) {
    replace_items(*list, replace);
  } else if (auto* tuple = value.get_if<Tuple>()) {
    replace_items(*tuple, replace);
  } else if (auto* entries = value.get_if<Map>()) {
    replace_tensors(*entries, replace);
  } else if (const auto* object = value.get_if<Object>()) {
    value = replaced(*object, replace);
  }
}

void replace_tensors(Map& entries, const TensorReplacer& replace) {
  for (auto& [key, item] : entries) replace_tensors(item, replace);
  replace_in_class(entries.subclass, replace);
}

void replace_tensors(StateTable& state, const TensorReplacer& replace) {
  replace_tensors(state.global, replace);
  for (StateTable::Group& group : state.groups) replace_tensors(group.options, replace);
  for (std::size_t row = 0; row < state.size(); ++row) replace_items(state.values(row), replace);
  for (auto& [row, details] : state.details) replace_in_class(details.subclass, replace);
}

void replace_tensors(Entry& entry, const TensorReplacer& replace) {
  std::visit([&](auto& held) { replace_tensors(held, replace); }, entry);
}

void replace_tensors(Document& document, const TensorReplacer& replace) {
  for (auto& entry : document) replace_tensors(entry.second, replace);
}

bool holds_tensor(const Value& value) {
  bool found = false;
  visit_tensors(value, {}, [&](const Trail&, const Value&) { found = true; });
  return found;
}

}  // namespace optstate::detail
