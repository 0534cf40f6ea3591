#include "formats/native/outline.hpp"

#include <bit>
#include <cstring>

#include "formats/native/value_encoder.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// Each list follows its length, and each value its tag, so no two documents run together.
class Outliner {
 public:
  explicit Outliner(Outline& out) : out_(out) { addresses_.reserve(out.items.capacity()); }

  void document(const Document& entries) {
    add(entries.size());
    for (const auto& [name, entry] : entries) {
      text(name);
      add(entry.index());
      const auto* const state = std::get_if<StateTable>(&entry);
      state != nullptr ? table(*state) : value(std::get<Value>(entry));
    }
    ties();
  }

 private:
  enum class Tag : std::uint8_t { tensor, map, list, tuple, object, string, bytes, number };

  template <class... Words>
  void add(Words... words) {
    (out_.words.push_back(static_cast<std::int64_t>(words)), ...);
  }

  void numbers(const auto& list) {
    add(list.size());
    for (const auto number : list) add(number);
  }

  void text(std::string_view characters) {
    add(characters.size());
    for (std::size_t at = 0; at < characters.size(); at += sizeof(std::int64_t))
      std::memcpy(&out_.words.emplace_back(), &characters[at],
                  std::min(sizeof(std::int64_t), characters.size() - at));
  }

  void key(KeyView view) { view.is_name ? text(view.name) : add(-1, view.index); }

  void tensor(const at::Tensor& data) {
    out_.is_complete = out_.is_complete && is_plain_dense(data);
    if (!out_.is_complete) return;
    add(Tag::tensor, data.key_set().raw_repr(), data.scalar_type(), data.get_device());
    numbers(data.sizes());
    for (const std::int64_t stride : data.strides()) add(stride);
    addresses_.push_back(reinterpret_cast<std::uintptr_t>(data.const_data_ptr()));
    Outline::Item& item = out_.items.back();
    if (data.numel() == 1) item.bits = number_cell(number_of(*item.value)).bits;
  }

  void value(const Value& held) {
    out_.items.push_back({&held, 0, objects_ > 0});
    if (const auto* data = held.get_if<at::Tensor>()) return tensor(*data);
    if (held.is<Stored>()) {
      out_.is_complete = false;
    } else if (const auto* entries = held.get_if<Map>()) {
      add(Tag::map);
      map(*entries);
    } else if (const auto* sequence = items_of(held)) {
      add(held.is<Tuple>() ? Tag::tuple : Tag::list);
      values(*sequence);
    } else if (const auto* foreign = held.get_if<Object>()) {
      add(Tag::object);
      object(foreign);
    } else if (const auto* characters = characters_of(held)) {
      add(held.is<Bytes>() ? Tag::bytes : Tag::string, characters->size());
    } else {
      const Cell number = number_cell(held);
      add(Tag::number, number.kind);
      out_.items.back().bits = number.bits;
    }
  }

  void values(const std::vector<Value>& sequence) {
    add(sequence.size());
    for (const Value& item : sequence) value(item);
  }

  void map(const Map& entries) {
    add(entries.size());
    for (const auto& [name, item] : entries) {
      key(name);
      value(item);
    }
    object(entries.subclass.get());
  }

  void object(const Object* foreign) {
    add(foreign != nullptr);
    if (foreign == nullptr) return;
    text(foreign->module);
    text(foreign->name);
    add(foreign->form);
    ++objects_;
    values(foreign->arguments);
    value(foreign->state);
    values(foreign->items);
    values(foreign->entries);
    --objects_;
  }

  // What a row shares with the one before is given once.
  void row(const StateTable& state, std::size_t i) {
    const StateTable::Layout& layout = state.layout(i);
    const Cells cells = state.cells(i);
    const bool has_new_layout = i == 0 || &layout != &state.layout(i - 1);
    const bool has_new_keys = i == 0 || state.columns_of(i) != state.columns_of(i - 1);
    text(state.name(i));
    add((has_new_layout ? 1 : 0) + (has_new_keys ? 2 : 0));
    if (has_new_layout) {
      const std::optional<TensorInfo> param = layout.info();
      add(param ? param->dtype : at::ScalarType::Undefined);
      numbers(param ? param->shape : at::IntArrayRef());
      numbers(layout.strides);
    }
    if (has_new_keys) {
      add(state.columns_of(i), cells.size());
      for (std::size_t column = 0; column < cells.size(); ++column) key(cells.key(column));
    }
    for (std::size_t column = 0; column < cells.size(); ++column) value(cells.value(column));
  }

  void table(const StateTable& state) {
    text(state.kind);
    text(state.schema);
    add(state.version, state.has_membership, state.has_names, state.size(), state.details.size(),
        state.groups.size());
    for (std::size_t i = 0; i < state.size(); ++i) {
      state.prefetch_after(i);
      row(state, i);
    }
    for (const auto& [i, details] : state.details) {
      add(i, details.aliases.size());
      for (const std::string& alias : details.aliases) text(alias);
      object(details.subclass.get());
    }
    for (const StateTable::Group& group : state.groups) {
      numbers(group.rows);
      map(group.options);
    }
    map(state.global);
  }

  // Each tensor that starts where an earlier one does, with the first of those. An AddressIndex
  // takes ten times as long for addresses that do not rise.
  void ties() {
    std::vector<std::uint32_t> firsts(std::bit_ceil(2 * addresses_.size()));  // Counted from one.
    const std::size_t mask = firsts.size() - 1;
    for (std::size_t i = 0; i < addresses_.size(); ++i) {
      std::size_t slot = ((addresses_[i] * 0x9E3779B97F4A7C15U) >> 32U) & mask;
      while (firsts[slot] != 0 && addresses_[firsts[slot] - 1] != addresses_[i])
        slot = (slot + 1) & mask;
      if (firsts[slot] != 0) add(i, firsts[slot]);
      if (firsts[slot] == 0) firsts[slot] = static_cast<std::uint32_t>(i + 1);
    }
  }

  Outline& out_;
  std::vector<std::uint64_t> addresses_;
  int objects_ = 0;  // Around the value at hand.
};

}  // namespace

Outline::Outline(const Document& document) {
  constexpr std::size_t kUsualWordsPerCell = 10;
  std::size_t cells = 1 << 12;
  for (const auto& entry : document) {
    if (const auto* state = std::get_if<StateTable>(&entry.second); state && state->size() > 0)
      cells += state->size() * state->cells(0).size();
  }
  words.reserve(cells * kUsualWordsPerCell);
  items.reserve(cells);
  Outliner(*this).document(document);
}

}  // namespace optstate::detail
