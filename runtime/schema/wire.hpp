// Fields under PyTorch's keys: in tuples, in nested dicts, and under earlier names.
#pragma once

#include <forward_list>

#include "schema/cases.hpp"
#include "state/failure.hpp"
#include "state/state_table.hpp"

namespace optstate::detail {

/// The wire name of a map that takes all keys that no other field has. It is its table's last
/// field.
inline constexpr std::string_view kOtherKeys = "*";

inline constexpr std::uint16_t kMostNumberedKeys = 4096;

/// Finds fields among cells, and keeps track of which keys no field has claimed.
class WireReader {
 public:
  WireReader(const Cells& wire, const Trail& trail, Problems& problems)
      : wire_(wire), trail_(trail), problems_(problems) {}

  /// The value of `first` or of one of its alternatives; null if there is none.
  const Value* take(const TableRules& table, const FieldRules& first);

  /// Adds the unclaimed entries of an open table to `extra`. In any other they are problems.
  void take_rest(const TableRules& table, Map& extra);

 private:
  const Value* at_key(const expression::WireName& name);
  const Value* numbered(const std::string& pattern);
  /// `tuple_sizes` is empty for an earlier name.
  const Value* look_up(const expression::WireName& name, std::span<const std::size_t> tuple_sizes);
  void refuse(const Trail& trail);
  void refuse_rest(const Value& value, const Trail& trail);
  bool is_taken(const Value& value) const;

  const Cells& wire_;
  const Trail& trail_;
  Problems& problems_;
  c10::SmallVector<const Value*, 24> taken_;
  c10::SmallVector<const Value*, 4> entered_;  // Tuples and dicts that fields lie in.
  bool entered_a_map_ = false;
  std::size_t keys_taken_ = 0;
  bool takes_others_ = false;
  std::forward_list<Value> gathered_;
};

/// What stands for a missing item of the field's list.
Value null_item(const FieldRules& field);

struct WireStyle {
  /// If set, a conditional field that is due in this case, but not yet created, is written as None.
  Case* pending = nullptr;
  /// Writes a number that has `form: "tensor"` as PyTorch's optimizers hold it.
  bool python_forms = false;
};

/// The inverse of conform(), as a Map or as a table's row. Each uses up the record's values.
Map to_wire(const TableRules& table, Record& record, const WireStyle& style = {});
void to_row(const TableRules& table, Record& record, StateTable& state, std::size_t row,
            const WireStyle& style = {});
inline Map to_wire(const TableRules& table, Record&& record) { return to_wire(table, record); }

}  // namespace optstate::detail
