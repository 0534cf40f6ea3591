#include "formats/native/value_encoder.hpp"

#include <algorithm>
#include <bit>

#include "state/limits.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

Cell element_cell(const Cell& tensor) {
  return {.kind = tensor.element_kind, .bits = tensor.element_bits, .origin = tensor.origin};
}

// The kind of all the cells, if a column has a vector for it. Null otherwise.
m::Kind column_kind(std::span<const Cell> cells) {
  const m::Kind kind = cells.empty() ? m::Kind::Null : cells.front().kind;
  const bool has_vector =
      kind == m::Kind::Integer || kind == m::Kind::Real || kind == m::Kind::Tensor;
  return has_vector && std::ranges::count(cells, kind, &Cell::kind) == std::ssize(cells)
             ? kind
             : m::Kind::Null;
}

template <class T, class Member>
fb::Offset<fb::Vector<T>> vector_of(fb::FlatBufferBuilder& builder, std::span<const Cell> cells,
                                    Member member) {
  T* out = nullptr;
  const auto vector = builder.CreateUninitializedVector(cells.size(), &out);
  for (const Cell& cell : cells) *out++ = std::bit_cast<T>(cell.*member);
  return vector;
}

}  // namespace

Cell number_cell(const Value& value) {
  if (const auto* number = value.get_if<std::int64_t>())
    return {.kind = m::Kind::Integer, .bits = *number};
  if (const auto* number = value.get_if<double>())
    return {.kind = m::Kind::Real, .bits = std::bit_cast<std::int64_t>(*number)};
  if (const auto* flag = value.get_if<bool>())
    return {.kind = m::Kind::Bool, .bits = *flag ? 1 : 0};
  return {};
}

const std::string* characters_of(const Value& value) {
  const auto* const bytes = value.get_if<Bytes>();
  return bytes != nullptr ? &bytes->data : value.get_if<std::string>();
}

struct ValueEncoder::Fields {
  m::Kind kind;
  std::optional<std::int64_t> integer{};
  std::optional<double> real{};
  fb::Offset<fb::String> text{};
  Offsets<m::Value> items{};
  Offsets<m::Key> keys{};
  fb::Offset<m::Layout> layout{};
  fb::Offset<m::Object> object{};
  fb::Offset<m::Column> column{};
  std::optional<std::uint32_t> origin{};  // Of a number.
};

void ValueEncoder::note_place(std::uint32_t origin, std::size_t from_end) {
  if (origins_ != nullptr)
    origins_->places.push_back({origin, static_cast<std::uint32_t>(from_end)});
}

template <class T>
fb::Offset<fb::Vector<T>> ValueEncoder::numbers(std::span<const Cell> cells) {
  const auto vector = vector_of<T>(builder, cells, &Cell::bits);
  for (std::size_t i = 0; i < cells.size(); ++i)
    note_place(cells[i].origin, vector.o - sizeof(fb::uoffset_t) - (i * sizeof(T)));
  return vector;
}

void ValueEncoder::require_room(std::size_t more) const {
  if (builder.GetSize() + more > kMaxManifestBytes || value_count_ > kMaxValues)
    fail(Code::limit, "it holds too much outside tensors; keep bulk data in tensors");
}

Cell ValueEncoder::finish(const Fields& fields) {
  require_room(0);
  m::ValueBuilder value(builder);
  if (fields.integer) value.add_integer(*fields.integer);
  if (fields.real) value.add_real(*fields.real);
  if (fields.origin) note_place(*fields.origin, builder.GetSize());
  value.add_text(fields.text);
  value.add_items(fields.items);
  value.add_keys(fields.keys);
  value.add_layout(fields.layout);
  value.add_object(fields.object);
  value.add_column(fields.column);
  value.add_kind(fields.kind);
  return {.kind = fields.kind, .number = value.Finish().o};
}

fb::Offset<m::Value> ValueEncoder::table(const Cell& cell) {
  switch (cell.kind) {
    case m::Kind::Null: return finish({cell.kind}).number;
    case m::Kind::Bool:
    case m::Kind::Integer:
      return finish({.kind = cell.kind, .integer = cell.bits, .origin = cell.origin}).number;
    case m::Kind::Real:
      return finish({.kind = cell.kind,
                     .real = std::bit_cast<double>(cell.bits),
                     .origin = cell.origin})
          .number;
    case m::Kind::Tensor:
      return finish({.kind = cell.kind,
                     .integer = cell.bits,
                     .items = cell.element_kind == m::Kind::Null
                                  ? 0
                                  : tables(std::array{element_cell(cell)}),
                     .layout = layouts[cell.number]})
          .number;
    default: return cell.number;
  }
}

Offsets<m::Value> ValueEncoder::tables(std::span<const Cell> cells) {
  c10::SmallVector<fb::Offset<m::Value>, 8> offsets;
  for (const Cell& cell : cells) offsets.push_back(table(cell));
  return builder.CreateVector(offsets.data(), offsets.size());
}

fb::Offset<m::Column> ValueEncoder::column(std::span<const Cell> cells) {
  require_room(cells.size() * 12);
  switch (column_kind(cells)) {
    case m::Kind::Integer: return m::CreateColumn(builder, numbers<std::int64_t>(cells));
    case m::Kind::Real: return m::CreateColumn(builder, 0, numbers<double>(cells));
    case m::Kind::Tensor: break;
    default: return m::CreateColumn(builder, 0, 0, 0, 0, 0, tables(cells));
  }
  std::vector<Cell> elements;
  for (const Cell& cell : cells) {
    if (cell.is_single) elements.push_back(element_cell(cell));
  }
  const auto positions = vector_of<std::uint32_t>(builder, cells, &Cell::number);
  const auto offsets = vector_of<std::int64_t>(builder, cells, &Cell::bits);
  return m::CreateColumn(builder, 0, 0, positions, offsets,
                         elements.empty() ? 0 : column(elements));
}

std::uint32_t ValueEncoder::layout(at::ScalarType dtype, at::IntArrayRef shape,
                                   at::IntArrayRef strides) {
  const auto code = static_cast<std::int64_t>(dtype);
  const auto [number, is_new] = known_layouts_.add({code, shape, strides});
  if (is_new) {
    const auto name = builder.CreateSharedString(dtype_name(dtype));
    const auto sizes = builder.CreateVector(shape.data(), shape.size());
    const auto steps = strides.empty() ? 0 : builder.CreateVector(strides.data(), strides.size());
    layouts.push_back(m::CreateLayout(builder, name, sizes, steps));
  }
  return number;
}

Offsets<m::Key> ValueEncoder::keys(const Cells& entries) {
  std::vector<fb::Offset<m::Key>> offsets;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const KeyView key(entries.key(i));
    require_room(key.name.size());
    offsets.push_back(
        m::CreateKey(builder, key.is_name ? builder.CreateString(key.name) : 0, key.index));
  }
  return builder.CreateVector(offsets);
}

std::vector<Cell> ValueEncoder::cells(std::span<const Value> values, const Trail& trail,
                                      int depth) {
  std::vector<Cell> out;
  out.reserve(values.size());
  for (const Value& item : values) out.push_back(cell(item, trail / out.size(), depth + 1));
  return out;
}

Cell ValueEncoder::container(Fields fields, std::span<const Cell> cells) {
  if (column_kind(cells) == m::Kind::Null) {
    fields.items = tables(cells);
  } else {
    fields.column = column(cells);
  }
  return finish(fields);
}

fb::Offset<m::Object> ValueEncoder::object(const Object& object, const Trail& trail, int depth) {
  const auto arguments = tables(cells(object.arguments, trail, depth));
  const auto state = table(cell(object.state, trail, depth + 1));
  const auto appended = tables(cells(object.items, trail, depth));
  const auto entries = tables(cells(object.entries, trail, depth));
  const auto module = builder.CreateSharedString(object.module);
  const auto name = builder.CreateSharedString(object.name);
  return m::CreateObject(builder, module, name, static_cast<std::uint8_t>(object.form), arguments,
                         state, appended, entries);
}

fb::Offset<m::Value> ValueEncoder::map(const Map& entries, const Trail& trail, int depth) {
  std::vector<Cell> items;
  items.reserve(entries.size());
  for (const auto& [key, item] : entries) items.push_back(cell(item, trail / key, depth + 1));
  const auto subclass = entries.subclass ? object(*entries.subclass, trail, depth) : 0;
  // Neighbouring maps often have the same keys.
  const auto key_of = &Map::value_type::first;
  if (last_map_ == nullptr || !std::ranges::equal(entries, *last_map_, {}, key_of, key_of))
    last_keys_ = keys(entries);
  last_map_ = &entries;
  return container({.kind = m::Kind::Map, .keys = last_keys_, .object = subclass}, items).number;
}

Cell ValueEncoder::tensor(const Value& tensor, const Trail& trail, std::uint32_t origin) {
  try {
    if (const auto* data = tensor.get_if<at::Tensor>()) require_plain(*data);
    const TensorInfo info = *info_of(tensor);
    if (info.sparse) {
      const SparseParts parts = sparse_parts(tensor);
      const auto items = tables(cells(std::array{parts.indices, parts.values}, trail, 0));
      const std::uint32_t number = layout(info.dtype, info.shape, {});
      return finish({.kind = m::Kind::Sparse,
                     .integer = parts.coalesced ? 1 : 0,
                     .items = items,
                     .layout = layouts[number]});
    }
    const bool is_single = info.numel() == 1;
    const Cell element = is_single ? number_cell(number_of(tensor)) : Cell();
    const Extent& extent = plan_.add(tensor);
    if (origins_ != nullptr) origins_->of_extents.resize(plan_.image().extents.size(), origin);
    return {m::Kind::Tensor,
            is_single,
            element.kind,
            layout(info.dtype, info.shape, extent.strides),
            static_cast<std::int64_t>(extent.offset),
            element.bits,
            origin};
  } catch (const Error& error) {
    problems.push_back(error.problems().front());
    problems.back().path = trail.path();
    return {};
  }
}

Cell ValueEncoder::cell(const Value& value, const Trail& trail, int depth) {
  if (depth > kMaxDepth) fail(Code::limit, "values nest more than ", kMaxDepth, " deep");
  const auto origin = static_cast<std::uint32_t>(value_count_);
  if (++value_count_ > kMaxValues) require_room(0);
  if (origins_ != nullptr) origins_->values.push_back(&value);
  if (value.is<at::Tensor>() || value.is<Stored>()) return tensor(value, trail, origin);
  if (const auto* entries = value.get_if<Map>())
    return {.kind = m::Kind::Map, .number = map(*entries, trail, depth).o};
  if (const auto* sequence = items_of(value))
    return container({value.is<Tuple>() ? m::Kind::Tuple : m::Kind::List},
                     cells(*sequence, trail, depth));
  if (const auto* foreign = value.get_if<Object>())
    return finish({.kind = m::Kind::Object, .object = object(*foreign, trail, depth)});
  const std::string* const characters = characters_of(value);
  if (characters == nullptr) {
    Cell number = number_cell(value);
    number.origin = origin;
    return number;
  }
  require_room(characters->size());
  const auto text = builder.CreateString(*characters);
  note_place(origin, text.o - sizeof(fb::uoffset_t));
  return finish({.kind = value.is<Bytes>() ? m::Kind::Bytes : m::Kind::String, .text = text});
}

}  // namespace optstate::detail
