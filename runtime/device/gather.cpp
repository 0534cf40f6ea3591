#include "device/gather.hpp"

#include "device/transfer.hpp"
#include "state/pieces.hpp"
#include "storage/payload.hpp"

namespace optstate::detail {
namespace {

at::Tensor elements_at(std::byte* start, const Stored& stored) {
  return tensor_over(borrowed_storage({start, stored->byte_span()}), stored->dtype, stored->shape,
                     stored->strides);
}

// Where the order of elements changes, they come through a mapping that lasts one piece.
at::Tensor elements_of(const Stored& stored, std::optional<Mapping>& mapping) {
  const Input& file = *stored->payload->file;
  if (file.local())
    return elements_at(mapping.emplace(*file.local()).data() + stored->offset, stored);
  if (stored->byte_span() >= kLargeTensorBytes) return fetch_now(stored, /*verify=*/false, 1);
  // Such a file keeps the bytes around a small read, for the tensors that share its chunk.
  file.read(stored->offset, {mapping.emplace(stored->byte_span()).data(), stored->byte_span()});
  return elements_at(mapping->data(), stored);
}

bool read_if_laid_out(const Stored& source, const StoredAs& as, std::uint64_t offset,
                      std::span<std::byte> out) {
  const bool fits = !source->pieces && source->dtype == as.dtype &&
                    same_layout(source->shape, source->strides, as.strides);
  if (fits) source->payload->file->read(source->offset + offset, out);
  return fits;
}

// The largest box that starts at element `first` and has at most `most`. Its elements are one run,
// so the dense `strides` are its own too.
Box box_from(at::IntArrayRef shape, at::IntArrayRef strides, std::int64_t first,
             std::int64_t most) {
  Box box = Box::whole(shape);
  for (const std::int64_t dim : slowest_first(shape, strides)) {
    const std::int64_t stride = strides[dim];
    box.offsets[dim] = first / stride % shape[dim];
    const bool takes_rows = first % stride == 0 && stride <= most;
    box.sizes[dim] = takes_rows ? std::min(most / stride, shape[dim] - box.offsets[dim]) : 1;
    if (takes_rows) break;
  }
  return box;
}

void gather_boxes(const Stored& source, const StoredAs& as, std::uint64_t offset,
                  std::span<std::byte> out, Ring& ring) {
  const std::size_t item_size = c10::elementSize(as.dtype);
  while (!out.empty()) {
    const Box box =
        box_from(source->shape, as.strides, static_cast<std::int64_t>(offset / item_size),
                 static_cast<std::int64_t>(out.size() / item_size));
    const auto bytes = out.first(static_cast<std::size_t>(box.numel()) * item_size);
    const Stored part = window(source, box).as<Stored>();
    if (!read_if_laid_out(part, as, 0, bytes)) {
      const at::Tensor all = tensor_over(borrowed_storage(bytes), as.dtype, box.sizes, as.strides);
      for (const Piece& piece : pieces_at(part, Box::whole(box.sizes))) {
        std::optional<Mapping> mapping;
        ring.copy(view_of(all, piece.box), elements_of(piece.open(), mapping));
      }
    }
    offset += bytes.size();
    out = out.subspan(bytes.size());
  }
}

}  // namespace

void gather_bytes(const Value& tensor, const StoredAs& as, std::uint64_t offset,
                  std::span<std::byte> out, Ring& ring) {
  if (const auto* in_memory = tensor.get_if<at::Tensor>())
    return copy_piece(Direction::out_of_tensor, *in_memory, as, offset, out, ring);
  const auto& source = tensor.as<Stored>();
  if (read_if_laid_out(source, as, offset, out)) return;
  const File* const file = source->pieces || source->dtype != as.dtype
                               ? nullptr
                               : source->payload->file->to_map(source->offset, source->byte_span());
  if (file == nullptr) return gather_boxes(source, as, offset, out, ring);
  const Mapping mapping(*file);
  copy_piece(Direction::out_of_tensor, elements_at(mapping.data() + source->offset, source), as,
             offset, out, ring);
}

}  // namespace optstate::detail
