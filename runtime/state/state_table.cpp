#include "state/state_table.hpp"

#include <algorithm>

#include "state/failure.hpp"

namespace optstate::detail {

std::optional<TensorInfo> StateTable::Layout::info() const {
  return shape && dtype ? std::optional(TensorInfo{*dtype, *shape}) : std::nullopt;
}

void StateTable::reserve(std::size_t rows, std::size_t cells_per_row) {
  rows_.reserve(rows);
  cells_.reserve(rows * cells_per_row);
}

std::size_t StateTable::add_row(std::string name) {
  return rows_.insert(std::move(name), {}) ? size() - 1 : kNoRow;
}

std::size_t StateTable::add_row(std::string name, ParamState param) {
  const std::size_t row = add_row(std::move(name));
  if (row == kNoRow) return row;
  set_state(row, std::move(param.state));
  if (!param.aliases.empty()) details[row].aliases = std::move(param.aliases);
  if (param.shape && param.dtype) {
    set_layout(row, {*param.dtype, *param.shape});
  } else if (param.shape || param.dtype) {
    known_layouts_.add(std::to_string(row) + ".");  // Half known, and so like no other.
    row_at(row).layout = static_cast<std::uint32_t>(layouts_.size());
    layouts_.push_back({std::move(param.shape), param.dtype});
  }
  return row;
}

std::size_t StateTable::find(std::string_view wanted, std::size_t guess) const {
  if (guess < size() && name(guess) == wanted) return guess;
  const std::size_t row = rows_.position(wanted);
  return row < size() ? row : kNoRow;
}

std::size_t StateTable::set_names(const std::vector<std::string>& names) {
  Dict<Row> renamed;
  renamed.reserve(size());
  for (std::size_t row = 0; row < size(); ++row) {
    if (!renamed.insert(names.at(row), row_at(row))) return row;
  }
  rows_ = std::move(renamed);
  return kNoRow;
}

std::span<const std::string> StateTable::aliases(std::size_t row) const {
  const auto found = details.find(row);
  return found == details.end() ? std::span<const std::string>() : found->second.aliases;
}

void StateTable::set_layout(std::size_t row, const TensorInfo& param, at::IntArrayRef strides) {
  const auto dtype = static_cast<std::int64_t>(param.dtype);
  const auto [number, is_new] = known_layouts_.add({dtype, param.shape, strides});
  if (is_new) layouts_.push_back({param.shape.vec(), param.dtype, strides.vec()});
  row_at(row).layout = number + 1;
}

Cells StateTable::cells(std::size_t row) const {
  return {columns_[row_at(row).columns], cells_.data() + row_at(row).first_cell};
}

std::span<Value> StateTable::values(std::size_t row) {
  return std::span(cells_).subspan(row_at(row).first_cell, columns_[row_at(row).columns].size());
}

void StateTable::prefetch_after(std::size_t row) const {
  const Cells far = cells(std::min(row + (2 * kLookAhead), size() - 1));
  for (std::size_t i = 0; i < far.size(); ++i) {
    if (const auto* tensor = far.value(i).get_if<at::Tensor>()) prefetch(*tensor);
    if (const auto* stored = far.value(i).get_if<Stored>()) prefetch_object(stored->get());
  }
  const Cells near = cells(std::min(row + kLookAhead, size() - 1));
  for (std::size_t i = 0; i < near.size(); ++i) {
    if (const auto* tensor = near.value(i).get_if<at::Tensor>()) prefetch_storage(*tensor);
  }
}

std::uint32_t StateTable::add_columns(std::span<const KeyView> keys) {
  if (keys.empty()) return 0;
  const auto view = [](const Key& key) { return KeyView(key); };
  if (std::ranges::equal(keys, columns_[last_columns_], {}, {}, view)) return last_columns_;
  std::string description;
  for (const KeyView& key : keys) {
    description +=
        key.is_name ? std::to_string(key.name.size()) + ":" : std::to_string(key.index) + ";";
    description += key.name;
  }
  const auto [number, is_new] = known_columns_.add(description);
  if (is_new) {
    std::vector<Key>& owned = columns_.emplace_back();
    for (const KeyView& key : keys) owned.push_back(key.owned());
  }
  return last_columns_ = number + 1;
}

std::span<Value> StateTable::set_columns(std::size_t row, std::uint32_t columns) {
  std::ranges::fill(values(row), Value());
  const std::size_t first = cells_.size();
  cells_.resize(first + columns_[columns].size());
  row_at(row).columns = columns;
  row_at(row).first_cell = first;
  return values(row);
}

void StateTable::set_state(std::size_t row, Map state) {
  c10::SmallVector<KeyView, 8> keys;
  for (const auto& entry : state) keys.emplace_back(entry.first);
  auto entry = state.begin();
  for (Value& value : set_columns(row, add_columns(keys))) value = std::move((entry++)->second);
  if (state.subclass || details.contains(row)) details[row].subclass = std::move(state.subclass);
}

Map StateTable::state(std::size_t row) const {
  const Cells held = cells(row);
  Map map;
  map.reserve(held.size());
  for (std::size_t i = 0; i < held.size(); ++i) map.insert(held.key(i), held.value(i));
  if (const auto found = details.find(row); found != details.end())
    map.subclass = found->second.subclass;
  return map;
}

ParamState StateTable::param(std::size_t row) const {
  const std::span<const std::string> names = aliases(row);
  return {state(row), {names.begin(), names.end()}, layout(row).shape, layout(row).dtype};
}

ParamGroup StateTable::group(std::size_t number) const {
  ParamGroup named{.options = groups[number].options};
  named.params.reserve(groups[number].rows.size());
  for (const std::size_t row : groups[number].rows) named.params.push_back(name(row));
  return named;
}

std::vector<std::size_t> StateTable::first_groups() const {
  std::vector<std::size_t> positions(size(), groups.size());
  for (std::size_t number = groups.size(); number-- > 0;) {
    for (const std::size_t row : groups[number].rows) positions[row] = number;
  }
  return positions;
}

StateTable table_of(StateDict state) {
  StateTable table;
  table.kind = std::move(state.kind);
  table.version = state.version;
  table.global = std::move(state.global);
  table.has_membership = state.has_membership;
  table.has_names = state.has_names;
  table.reserve(state.params.size(), 3);
  for (auto& [name, param] : state.params) table.add_row(std::move(name), std::move(param));
  Problems problems;
  for (ParamGroup& group : state.groups) {
    std::vector<std::size_t> rows;
    for (const std::string& name : group.params) {
      rows.push_back(table.find(name, rows.empty() ? 0 : rows.back() + 1));
      if (rows.back() != kNoRow) continue;
      problems.push_back({.code = Code::missing,
                          .path = {"param_groups", table.groups.size()},
                          .message = "lists " + name + ", which is not among the parameters"});
    }
    table.groups.push_back({std::move(rows), std::move(group.options)});
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  return table;
}

StateDict state_dict_of(const StateTable& table) {
  StateDict state{.kind = table.kind,
                  .version = table.version,
                  .global = table.global,
                  .has_membership = table.has_membership,
                  .has_names = table.has_names};
  state.params.reserve(table.size());
  for (std::size_t row = 0; row < table.size(); ++row)
    state.params.insert(table.name(row), table.param(row));
  for (std::size_t i = 0; i < table.groups.size(); ++i) state.groups.push_back(table.group(i));
  return state;
}

}  // namespace optstate::detail
