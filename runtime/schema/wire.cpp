#include "schema/wire.hpp"

#include <algorithm>
#include <forward_list>

#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// A float32 holds integers up to 2^24 exactly.
Value python_scalar(const Value& number) {
  const double real = to_real(number);
  const bool exact = static_cast<double>(static_cast<float>(real)) == real;
  const bool can_count_on = number.is<double>() || real < 0x1p24;
  return scalar_tensor(real, exact && can_count_on ? at::kFloat : at::kDouble);
}

void item_to_wire(const FieldRules& field, Value& item, WireStyle style) {
  if (item.is<None>()) {
    if (!field.spec.null_items.empty()) item = null_item(field);
  } else if (field.spec.type == FieldType::table) {
    style.pending = nullptr;
    Record nested(*field.table.spec, std::move(item.as<Map>()));
    Map wire = to_wire(field.table, nested, style);
    item = field.table.is_tuple ? (wire.empty() ? Tuple() : wire.begin()->second)
                                : Value(std::move(wire));
  } else if (style.python_forms && field.spec.form == "tensor") {
    item = python_scalar(item);
  }
}

void value_to_wire(const FieldRules& field, Value& value, const WireStyle& style) {
  if (field.spec.container == Container::none) {
    item_to_wire(field, value, style);
  } else if (auto* items = value.get_if<List>()) {
    for (Value& item : *items) item_to_wire(field, item, style);
  } else if (auto* entries = value.get_if<Map>()) {
    for (auto& entry : *entries) item_to_wire(field, entry.second, style);
  }
}

// Whether an absent field is written as None.
bool stands_as_none(const FieldRules& field, const Seen& self, const WireStyle& style) {
  const FieldSpec& spec = field.spec;
  const bool takes_none = spec.nullable || spec.type == FieldType::any;
  if (spec.optional || field.alternatives.size() != 1) return false;
  if (!field.when) return takes_none;
  const Question question{style.pending, &self};
  return style.pending != nullptr && !takes_none && question.can_answer(*field.when) &&
         question.holds(*field.when);
}

// A record's keys in order, each with its value, which stays in the record. Both are borrowed.
class Wire {
 public:
  Wire(const TableRules& table, Record& record, const WireStyle& style) {
    // Conditions read the record, so they are evaluated before it changes.
    const Seen self(record);
    c10::SmallVector<std::size_t, 8> as_none;
    for (const FieldRules& field : table.fields) {
      if (!record[field.slot] && stands_as_none(field, self, style)) as_none.push_back(field.slot);
    }
    for (const std::size_t slot : as_none) record[slot].emplace();
    Map* others = nullptr;
    for (const FieldRules& field : table.fields) {
      if (!record[field.slot]) continue;
      Value& value = *record[field.slot];
      value_to_wire(field, value, style);
      if (field.wire.key == kOtherKeys) {
        others = value.get_if<Map>();
      } else if (value.is<List>() && field.wire.is_numbered()) {
        add_numbered(field, value.as<List>());
      } else {
        add(field, value);
      }
    }
    declared_ = keys.size();
    if (others != nullptr) add_all(*others, nullptr, "the key ");
    add_all(record.extra, others, "the extra key ");
  }

  c10::SmallVector<KeyView, 16> keys;
  c10::SmallVector<Value*, 16> values;

 private:
  void add(const FieldRules& field, Value& value) {
    const expression::WireName& name = field.wire;
    const bool is_first_at_key =
        !field.shares_key || std::ranges::count(keys, KeyView(name.key)) == 0;
    if (name.is_plain() && !is_first_at_key)
      fail(Code::ambiguous, "two alternatives for ", name.key, " are both set");
    if (is_first_at_key) {
      keys.emplace_back(name.key);
      values.push_back(&value);
    }
    if (name.is_plain()) return;
    // The slot of the first field in a tuple or a nested dict comes to hold all of it.
    Value item = std::move(value);
    if (is_first_at_key) value = None();
    Value* place = values[std::ranges::find(keys, KeyView(name.key)) - keys.begin()];
    for (const auto& [index, subkey] : name.path) {
      if (place->is<None>()) *place = index ? Value(Tuple()) : Value(Map());
      if (index && *index >= place->as<Tuple>().size()) place->as<Tuple>().resize(*index + 1);
      place = index ? &place->as<Tuple>()[*index] : &place->as<Map>()[subkey];
    }
    *place = std::move(item);
  }

  void add_numbered(const FieldRules& field, List& items) {
    for (std::size_t i = 0; i < items.size(); ++i) {
      if (!field.spec.null_items.empty() && items[i] == null_item(field)) continue;
      keys.emplace_back(numbered_keys_.emplace_front(expression::numbered_key(field.wire.key, i)));
      values.push_back(&items[i]);
    }
  }

  void add_all(Map& entries, const Map* earlier, const char* what) {
    for (auto& [key, value] : entries) {
      if (std::count(keys.begin(), keys.begin() + declared_, KeyView(key)) > 0 ||
          (earlier != nullptr && earlier->contains(key)))
        fail(Code::ambiguous, what, to_string(key), " is also a field of the schema");
      keys.emplace_back(key);
      values.push_back(&value);
    }
  }

  std::size_t declared_ = 0;
  std::forward_list<std::string> numbered_keys_;
};

}  // namespace

Value null_item(const FieldRules& field) {
  return field.spec.null_items == "[]" ? Value(List()) : Value();
}

Map to_wire(const TableRules& table, Record& record, const WireStyle& style) {
  const Wire wire(table, record, style);
  Map map;
  map.reserve(wire.keys.size());
  for (std::size_t i = 0; i < wire.keys.size(); ++i)
    map.insert(wire.keys[i].owned(), std::move(*wire.values[i]));
  return map;
}

void to_row(const TableRules& table, Record& record, StateTable& state, std::size_t row,
            const WireStyle& style) {
  const Wire wire(table, record, style);
  auto next = wire.values.begin();
  for (Value& cell : state.set_columns(row, state.add_columns(wire.keys)))
    cell = std::move(**next++);
}

}  // namespace optstate::detail
