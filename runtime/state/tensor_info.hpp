// Tensors, whether in memory or still in a file.
#pragma once

#include <c10/util/DimVector.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "optstate/detail/tensor_info.hpp"
#include "optstate/value.hpp"

namespace optstate::detail {

struct Payload;
struct Piece;

struct StoredSparse;

/// Sizes or strides. A file can describe millions of tensors, and few have more dimensions.
using Dims = c10::SmallVector<std::int64_t, 2>;
/// None, or a tensor's only element.
using Element = std::variant<None, bool, std::int64_t, double>;

/// Where a tensor's bytes lie. Readers check every extent when they make one.
struct StoredTensor {
  at::ScalarType dtype = at::kByte;
  std::optional<at::ScalarType> cast_to{};
  Dims shape{};
  Dims strides{};
  std::shared_ptr<Payload> payload{};
  std::uint64_t offset = 0;  // In the payload's file.
  /// Of a one-element real tensor, so that checking a step count needs no payload.
  Element element{};

  /// A sparse COO tensor has this in place of strides and an offset.
  std::shared_ptr<const StoredSparse> sparse{};
  /// A tensor that lies in several places has these, with dense strides, in place of a payload.
  std::shared_ptr<const std::vector<Piece>> pieces{};

  /// From the first element to the end of the last.
  std::uint64_t byte_span() const;
};

struct StoredSparse {
  Stored indices;
  Stored values;
  bool coalesced;
};

/// It may be null, as a sparse tensor's storage is.
template <class T>
void prefetch_object(const T* object) {
  for (std::size_t at = 0; object != nullptr && at < sizeof(T); at += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(object) + at);
}
/// A pass over many small tensors would otherwise wait for memory at each of them.
inline void prefetch(const at::Tensor& tensor) { prefetch_object(tensor.unsafeGetTensorImpl()); }
/// For one that was prefetched some time ago.
inline void prefetch_storage(const at::Tensor& tensor) {
  prefetch_object(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
}
/// How many parameters ahead to do so.
inline constexpr std::size_t kLookAhead = 8;

/// The item that far after `item` in a contiguous range, or its last.
template <class Items>
const auto& ahead_of(const typename Items::value_type& item, const Items& items,
                     std::size_t distance = kLookAhead) {
  return items[std::min<std::size_t>(&item - items.data() + distance, items.size() - 1)];
}

/// Nothing if the value is no tensor.
std::optional<TensorInfo> info_of(const Value& value);

/// These four take strided tensors only. A stored tensor's address is only a hash of its place.
at::IntArrayRef strides_of(const Value& source);
std::uint64_t address_of(const Value& source);
/// Whether both are the same elements in the same place, as tied weights are.
bool same_view(const at::Tensor& a, const at::Tensor& b);
bool same_source(const Value& a, const Value& b);

/// A bool, integer or double, also out of a one-element tensor or a NumPy scalar. None for anything
/// else.
Value number_of(const Value& value);
/// None unless `number` is a bool, an integer or a double.
Element element_of(const Value& number);
Value number_from_bytes(at::ScalarType dtype, const void* element);
bool is_real_number_dtype(at::ScalarType dtype);

/// As `torch` spells it: "float32". Quantized dtypes have no plain storage and are never found.
std::string dtype_name(at::ScalarType dtype);
std::optional<at::ScalarType> find_dtype(std::string_view name);
/// Throws Error where find_dtype() finds nothing.
at::ScalarType dtype_named(std::string_view name);

std::string shape_text(at::IntArrayRef shape);

/// Bytes from the first element to the end of the last. Throws Error for a rank past the cap, a
/// negative size or stride, or an overflow.
std::uint64_t checked_byte_span(at::ScalarType dtype, at::IntArrayRef shape,
                                at::IntArrayRef strides);

bool is_row_major(at::IntArrayRef shape, at::IntArrayRef strides);
/// Whether the elements fill their span exactly once, in some order of dimensions.
bool is_dense(at::IntArrayRef shape, at::IntArrayRef strides);
/// Whether both put each element at the same place; a dimension of size 1 has no say.
bool same_layout(at::IntArrayRef shape, at::IntArrayRef a, at::IntArrayRef b);
c10::DimVector row_major_strides(at::IntArrayRef shape);
/// `strides` if they are dense, else dense ones that keep their order of dimensions.
c10::DimVector dense_strides(at::IntArrayRef shape, at::IntArrayRef strides);

/// A plain tensor over `storage`, with no autograd history. `offset` is in elements.
at::Tensor tensor_over(c10::Storage storage, at::ScalarType dtype, at::IntArrayRef shape,
                       at::IntArrayRef strides, std::int64_t offset = 0);

/// Of rank 0, on the CPU.
at::Tensor scalar_tensor(double number, at::ScalarType dtype);

/// Over memory that the caller keeps alive.
c10::Storage borrowed_storage(std::span<std::byte> bytes);

/// Throws Error for a tensor that has no plain bytes to save: quantized, meta, nested and so on.
void require_plain(const at::Tensor& tensor);
/// Whether it passes that, and is not sparse.
bool is_plain_dense(const at::Tensor& tensor);

/// The parts of a sparse tensor, stored or in memory.
struct SparseParts {
  Value indices;
  Value values;
  bool coalesced;
};
SparseParts sparse_parts(const Value& tensor);

/// Throws Error unless the parts fit each other and the shape.
Stored make_sparse(at::IntArrayRef shape, const SparseParts& parts);

}  // namespace optstate::detail
