#pragma once

#include "state/bulk_vector.hpp"
#include "state/document.hpp"

namespace optstate::detail {

/// All of a document that decides how its file is laid out: names, keys, kinds, lengths, dtypes,
/// shapes, strides, and which tensors start at one address. Documents with the same words differ
/// only in their tensors' data, their numbers and the characters of their strings.
///
/// It must cover whatever encode_manifest() and PayloadPlan read, and go in their order.
struct Outline {
  /// It borrows the document's values.
  explicit Outline(const Document& document);

  struct Item {
    const Value* value;
    /// Of a number, or of a tensor's only element.
    std::int64_t bits;
    /// Whether it lies in an Object, which others may hold too.
    bool is_shared;
  };

  BulkVector<std::int64_t> words;
  BulkVector<Item> items;
  /// False if a tensor is sparse, is still in a file, or cannot be saved.
  bool is_complete = true;
};

}  // namespace optstate::detail
