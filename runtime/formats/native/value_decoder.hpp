// Values out of a manifest's tables and columns. Each function throws Error for a malformed one.
#pragma once

#include <memory>
#include <unordered_map>

#include "manifest_generated.h"
#include "state/bulk_vector.hpp"
#include "state/tensor_info.hpp"
#include "storage/payload.hpp"

namespace optstate::detail {

namespace fb = flatbuffers;
namespace m = optstate::manifest;

void require_in_manifest(bool condition, const char* what);

class ValueDecoder {
 public:
  /// The manifest has passed FlatBuffers' verifier.
  ValueDecoder(const m::Manifest& manifest, std::size_t manifest_size,
               const std::shared_ptr<Payload>& payload);

  Value value(const m::Value& saved, int depth);
  Map map(const m::Value& saved, int depth);
  Object object(const m::Object* saved, int depth);
  Key key(const m::Key& saved);
  std::string text(const fb::String* string);
  const StoredTensor& layout(const m::Layout* saved);
  const StoredTensor& layout_at(std::uint32_t position);
  /// After layout_at().
  bool has_strides(std::uint32_t position) const {
    return manifest_.layouts()->Get(position)->strides() != nullptr;
  }

  /// Tables may be shared, so a small manifest could otherwise stand for an enormous document.
  void spend(std::size_t bytes);

  /// Gives a column's values in turn.
  class Column {
   public:
    Column(ValueDecoder& decoder, const m::Column& saved, int depth);
    std::size_t remaining() const { return size_ - next_; }
    Value next();

   private:
    ValueDecoder* decoder_;
    const m::Column* saved_;
    int depth_;
    fb::uoffset_t size_ = 0;
    fb::uoffset_t next_ = 0;
    std::shared_ptr<BulkVector<StoredTensor>> tensors_;  // One allocation for all of them.
    std::unique_ptr<Column> elements_;
  };

 private:
  template <class Sequence>
  Sequence items(const fb::Vector<fb::Offset<m::Value>>* saved, const m::Column* column, int depth);
  Value tensor(const m::Value& saved);
  void place(StoredTensor& tensor, std::int64_t offset, const Value& element) const;

  const m::Manifest& manifest_;
  const std::shared_ptr<Payload>& payload_;
  std::size_t budget_;
  std::unordered_map<const m::Layout*, StoredTensor> layouts_;
  std::vector<const StoredTensor*> listed_layouts_;
};

}  // namespace optstate::detail
