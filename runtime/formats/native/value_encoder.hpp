// Values into a manifest's tables and columns.
#pragma once

#include <span>
#include <vector>

#include "formats/native/manifest.hpp"
#include "manifest_generated.h"
#include "state/cells.hpp"
#include "state/failure.hpp"
#include "state/interner.hpp"

namespace optstate::detail {

namespace fb = flatbuffers;
namespace m = optstate::manifest;

template <class T>
using Offsets = fb::Offset<fb::Vector<fb::Offset<T>>>;

/// A value that has its place in the payload, but not yet in the manifest: the values beside it
/// decide whether it goes into a column of numbers or into a table of its own.
struct Cell {
  m::Kind kind = m::Kind::Null;
  bool is_single = false;  // A tensor of one element.
  m::Kind element_kind = m::Kind::Null;
  /// A tensor's layout; for any kind that no column holds, the offset of its finished table.
  std::uint32_t number = 0;
  std::int64_t bits = 0;  // Of a number, or a tensor's offset.
  std::int64_t element_bits = 0;
  std::uint32_t origin = 0;  // Its position among all values.
};

/// Of the kind Null for anything but a bool, an integer or a double.
Cell number_cell(const Value& value);

class ValueEncoder {
 public:
  /// `origins` may be null.
  ValueEncoder(PayloadPlan& plan, std::size_t expected_bytes, Origins* origins)
      : builder(expected_bytes), plan_(plan), origins_(origins) {
    builder.ForceDefaults(true);
  }

  Cell cell(const Value& value, const Trail& trail, int depth);
  fb::Offset<m::Value> table(const Cell& cell);
  fb::Offset<m::Column> column(std::span<const Cell> cells);

  fb::Offset<m::Value> map(const Map& entries, const Trail& trail, int depth);
  fb::Offset<m::Object> object(const Object& object, const Trail& trail, int depth);
  Offsets<m::Key> keys(const Cells& entries);
  /// Its position in `layouts`. Each distinct one is written once.
  std::uint32_t layout(at::ScalarType dtype, at::IntArrayRef shape, at::IntArrayRef strides);

  /// Throws Error if the manifest would pass its limits.
  void require_room(std::size_t more) const;

  fb::FlatBufferBuilder builder;
  std::vector<fb::Offset<m::Layout>> layouts;
  /// Tensors that no file can hold.
  Problems problems;

 private:
  struct Fields;
  Cell finish(const Fields& fields);
  Cell container(Fields fields, std::span<const Cell> cells);
  Cell tensor(const Value& tensor, const Trail& trail, std::uint32_t origin);
  std::vector<Cell> cells(std::span<const Value> values, const Trail& trail, int depth);
  Offsets<m::Value> tables(std::span<const Cell> cells);
  template <class T>
  fb::Offset<fb::Vector<T>> numbers(std::span<const Cell> cells);
  void note_place(std::uint32_t origin, std::size_t from_end);

  PayloadPlan& plan_;
  Origins* origins_;
  Interner known_layouts_;
  const Map* last_map_ = nullptr;
  Offsets<m::Key> last_keys_;
  std::uint64_t value_count_ = 0;
};

}  // namespace optstate::detail
