#include "sharding/share.hpp"

#include "sharding/encoding.hpp"
#include "sharding/fingerprint.hpp"
#include "sharding/leaves.hpp"
#include "state/renaming.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

std::string name_in_file(const LiveTensor& tensor) {
  return part_name(tensor.global_names.front(), tensor.box);
}

std::int64_t bytes_in(const Entry& entry) {
  std::int64_t bytes = 0;
  visit_tensors(entry, [&](const Trail&, const Value& tensor) {
    const TensorInfo info = *info_of(tensor);
    if (!info.sparse) bytes += static_cast<std::int64_t>(info.bytes());
  });
  return bytes;
}

}  // namespace

Share::Share(Document document, const std::vector<HeldEntry>& held, Mesh mesh)
    : document_(std::move(document)), mesh_(std::move(mesh)) {
  for (const HeldEntry& entry : held) {
    splits_.push_back(entry.split);
    pers_.push_back(entry.per ? Numbers{entry.per->rank, entry.per->size} : Numbers());
    add_units(splits_.size() - 1, entry);
  }
}

const Document::value_type& Share::entry_at(std::size_t entry) const {
  return document_.begin()[static_cast<std::ptrdiff_t>(entry)];
}

void Share::add_units(std::size_t entry, const HeldEntry& held) {
  Dict<const LiveTensor*> by_name;
  for (const LiveTensor& tensor : held.tensors) {
    for (const std::string& name : tensor.names) by_name.insert(name, &tensor);
  }
  const auto tensor_named = [&](const std::string& name) {
    return by_name.contains(name) ? *by_name.at(name) : LiveTensor{{name}, {name}, {}, {}};
  };
  Entry& captured = document_.at(held.name);
  if (held.split == Split::by_leaf) captured = Value(leaves_of(std::get<Value>(captured)));
  if (is_by_name(held.split)) {
    for (const auto& item : std::get<Value>(captured).as<Map>()) {
      const std::string name = key_text(item.first);
      if (LiveTensor tensor = tensor_named(name); tensor.names.front() == name && !tensor.is_absent)
        units_.push_back({entry, name, std::move(tensor)});
    }
    if (std::get<Value>(captured).as<Map>().subclass) units_.push_back({entry, {}, {}});
    return;
  }
  auto* const state = std::get_if<StateTable>(&captured);
  if (held.split == Split::by_param) {
    for (std::size_t row = 0; row < state->size(); ++row) {
      if (LiveTensor tensor = tensor_named(state->name(row)); !tensor.is_absent)
        units_.push_back({entry, state->name(row), std::move(tensor)});
    }
    if (state->global.empty()) return;
  } else if (state != nullptr) {
    rename_params(*state,
                  [&](const std::string& name) { return name_in_file(tensor_named(name)); });
  }
  units_.push_back({entry, {}, {}});
}

Entry Share::empty_like(std::size_t entry) const {
  const auto* const state = std::get_if<StateTable>(&entry_at(entry).second);
  if (state == nullptr) return Value(Map());
  return table_of({.kind = state->kind, .version = state->version});
}

void Share::copy_unit(const Unit& unit, Entry& into) const {
  const Entry& from = entry_at(unit.entry).second;
  if (is_by_name(splits_[unit.entry]) && !unit.tensor) {
    std::get<Value>(into).as<Map>().subclass = std::get<Value>(from).as<Map>().subclass;
  } else if (is_by_name(splits_[unit.entry])) {
    std::get<Value>(into).as<Map>().insert(name_in_file(*unit.tensor),
                                           std::get<Value>(from).as<Map>().at(unit.name));
  } else if (splits_[unit.entry] != Split::by_param) {
    into = from;
  } else if (unit.tensor) {
    const auto& table = std::get<StateTable>(from);
    ParamState state = table.param(table.find(unit.name));
    state.aliases.clear();  // The index has them.
    std::get<StateTable>(into).add_row(name_in_file(*unit.tensor), std::move(state));
  } else {
    std::get<StateTable>(into).global = std::get<StateTable>(from).global;
  }
}

const StateTable& Share::table_at(std::size_t entry) const {
  static const StateTable* const none = new StateTable;  // A save may outlast static objects.
  return splits_[entry] == Split::by_param ? std::get<StateTable>(entry_at(entry).second) : *none;
}

std::string Share::layout() const {
  std::vector<EntryLayout> entries;
  auto unit = units_.begin();
  for (std::size_t entry = 0; entry < splits_.size(); ++entry) {
    const StateTable& state = table_at(entry);
    const std::vector<std::size_t> groups = state.first_groups();
    std::vector<std::vector<std::string>> names;
    Numbers numbers;
    for (; unit != units_.end() && unit->entry == entry; ++unit) {
      Entry alone = empty_like(entry);
      copy_unit(*unit, alone);
      const std::optional<LiveTensor>& tensor = unit->tensor;
      const std::size_t row = tensor ? state.find(unit->name) : kNoRow;
      const bool has_group = row != kNoRow && groups[row] < state.groups.size();
      const bool is_shard = tensor && tensor->box;
      names.push_back(tensor ? tensor->global_names : std::vector<std::string>());
      numbers.insert(numbers.end(),
                     {bytes_in(alone), has_group ? static_cast<std::int64_t>(groups[row]) : -1,
                      is_shard ? std::ssize(tensor->shape) : -1});
      if (!is_shard) continue;
      for (const c10::DimVector* list :
           {&tensor->shape, &tensor->box->offsets, &tensor->box->sizes})
        numbers.insert(numbers.end(), list->begin(), list->end());
    }
    entries.push_back({entry_at(entry).first, static_cast<std::int64_t>(splits_[entry]), state.kind,
                       state.version, encode_message(names), std::move(numbers), pers_[entry]});
  }
  return encode_message(entries);
}

std::string Share::options() const {
  Map entries;
  for (std::size_t entry = 0; entry < splits_.size(); ++entry) {
    List options;
    for (const StateTable::Group& group : table_at(entry).groups) options.push_back(group.options);
    entries.insert(entry_at(entry).first, std::move(options));
  }
  return encode_value(entries);
}

std::string Share::entry_names() const {
  std::vector<std::string> names;
  for (const auto& entry : document_) names.push_back(entry.first);
  return encode_message(names);
}

Numbers Share::fingerprints(const Numbers& units, int max_threads) const {
  std::vector<Entry> chosen;
  for (const std::int64_t i : units)
    copy_unit(units_.at(i), chosen.emplace_back(empty_like(units_.at(i).entry)));
  return detail::fingerprints(std::move(chosen), max_threads);
}

Document Share::document(const Numbers& shared, const Numbers& written) const {
  std::vector<bool> is_written(units_.size(), true);
  for (const std::int64_t i : shared) is_written.at(i) = false;
  for (const std::int64_t i : written) is_written.at(i) = true;
  Document file;
  for (std::size_t i = 0; i < units_.size(); ++i) {
    if (!is_written[i]) continue;
    const std::string& name = entry_at(units_[i].entry).first;
    if (!file.contains(name)) file.insert(name, empty_like(units_[i].entry));
    copy_unit(units_[i], file.at(name));
  }
  for (auto& [name, entry] : file) {
    if (auto* state = std::get_if<StateTable>(&entry))
      state->schema = std::get<StateTable>(document_.at(name)).schema;
  }
  return file;
}

}  // namespace optstate::detail
