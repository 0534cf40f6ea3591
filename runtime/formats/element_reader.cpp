#include "formats/element_reader.hpp"

#include <array>

#include "device/transfer.hpp"
#include "state/failure.hpp"
#include "state/pieces.hpp"

namespace optstate::detail {

Element ElementReader::element_of(const StoredTensor& stored, const Block& block) {
  if (c10::multiply_integers(stored.shape) != 1 || !is_real_number_dtype(stored.dtype)) return {};
  const Payload& payload = *stored.payload;
  if (payload.unpack) payload.unpack(block);
  std::array<std::byte, sizeof(double)> buffer{};
  const auto element = std::span(buffer).first(c10::elementSize(stored.dtype));
  payload.file->read(stored.offset, element);
  const bool has_checksum = payload.checksum != Checksum::none;
  if (has_checksum && block.size == element.size()) {
    if (checksum_of(payload.checksum, element) != block.checksum)
      raise(damage_problem({&payload, block}, "a scalar"));
  } else if (has_checksum && verified_.emplace(&payload, block.offset).second) {
    verify_now(std::make_shared<StoredTensor>(stored));
  }
  return detail::element_of(number_from_bytes(stored.dtype, element.data()));
}

std::vector<std::int64_t> strides_to_record(const Value& tensor) {
  const TensorInfo info = *info_of(tensor);
  const c10::DimVector strides = dense_strides(info.shape, strides_of(tensor));
  if (info.numel() == 0 || is_row_major(info.shape, strides)) return {};
  return {strides.begin(), strides.end()};
}

Stored with_recorded_strides(const Stored& stored, at::IntArrayRef strides) {
  if (strides.size() != stored->shape.size() || c10::multiply_integers(stored->shape) < 2)
    return stored;
  checked_byte_span(stored->dtype, stored->shape, strides);
  if (!is_dense(stored->shape, strides)) return stored;
  auto whole = std::make_shared<StoredTensor>(
      *assemble(stored->dtype, stored->shape, pieces_at(stored, Box::whole(stored->shape))));
  whole->strides = Dims(strides);
  return whole;
}

Value resolved(const Value& stored, bool conjugate, bool negate) {
  const at::Tensor tensor = fetch_now(stored, /*verify=*/true, 0);
  tensor._set_conj(conjugate && tensor.is_complex());
  tensor._set_neg(negate);
  return tensor.resolve_conj().resolve_neg();
}

}  // namespace optstate::detail
