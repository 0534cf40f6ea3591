#include "pipeline/save/detach.hpp"

#include "device/transfer.hpp"
#include "formats/native/native.hpp"
#include "formats/native/payload_plan.hpp"
#include "pipeline/save/snapshot_memory.hpp"
#include "state/walk.hpp"

namespace optstate::detail {

std::shared_ptr<Mapping> detach_tensors(Document& document, const WorkOptions& work,
                                        const MemorySource& get_memory,
                                        const std::function<bool(const Value&)>& skip) {
  require_plain_tensors(document);
  PayloadPlan plan;
  std::vector<Extent> extents;
  visit_tensors(document, [&](const Trail&, const Value& tensor) {
    if (!skip || !skip(tensor))
      extents.push_back(info_of(tensor)->sparse ? Extent() : plan.add(tensor));
  });
  plan.end_chunk();
  std::shared_ptr<Mapping> memory = get_memory(plan.size());
  render_into(plan.image(), memory->data(), work);
  auto next = extents.begin();
  replace_tensors(document, [&](const Value& tensor) -> Value {
    if (skip && skip(tensor)) return tensor;
    const TensorInfo info = *info_of(tensor);
    const Extent& extent = *next++;
    if (info.sparse || info.numel() == 0)
      return fetch_now(tensor, /*verify=*/false, work.max_threads);
    return tensor_over(borrowed_storage({memory->data() + extent.offset, extent.size}), info.dtype,
                       info.shape, extent.strides);
  });
  return memory;
}

Write detached_writer(Format format, const Location& path, Document document, const Labels& labels,
                      const WorkOptions& work) {
  if (format == Format::native) {
    const auto image = std::make_shared<NativeImage>(document, labels);
    const std::shared_ptr<Mapping> memory = snapshot_memory(image->payload_size());
    image->detach_into(memory->data(), work);
    return [image, memory, path](const WorkOptions& later) { image->replace(path, later); };
  }
  const std::shared_ptr<Mapping> memory = detach_tensors(document, work, snapshot_memory);
  return [memory, write = writer_for(format, path, std::move(document))](const WorkOptions& later) {
    write(later);
  };
}

}  // namespace optstate::detail
