#include "formats/dcp/dcp_storage.hpp"

#include "formats/dcp/dcp_zstd.hpp"
#include "formats/torch/torch_files.hpp"
#include "state/failure.hpp"

namespace optstate::detail {

Value DcpStorage::read(const DcpItem& item, std::uint64_t tensor_bytes) {
  const std::scoped_lock lock(mutex_);
  Value value;
  naming_file(item.file, [&] {
    std::shared_ptr<Input>& opened = files_[item.file];
    if (opened == nullptr) opened = directory_.open_part(item.file, pool_);
    std::shared_ptr<Input> file = opened;
    Block place = item.place;
    if (place.offset > file->size() || place.size > file->size() - place.offset)
      fail(Code::damaged, "the file is truncated: it has ", file->size(), " bytes");
    for (const std::string& transform : item.transforms) {
      if (item.transforms.size() > 1 || !(transform + ".").starts_with("stream.zstd/1."))
        fail(Code::unsupported, "it was written through ", c10::Join(" and ", item.transforms),
             "; of DCP's extensions, only stream.zstd/1 alone can be read");
      if (decompressed_ == nullptr) (decompressed_ = File::scratch())->is_compressed = true;
      place = append_decompressed(*file, place, tensor_bytes, *decompressed_);
      file = decompressed_;
    }
    const std::string start = file->read_text(place.offset, std::min<std::uint64_t>(place.size, 9));
    if (start.size() == 9 && start[7] == '\0' && start[8] == '{') {
      fail(Code::unsupported, "it holds safetensors; save with DCP's default serialization format");
    }
    value = read_torch_zip(file, place);
  });
  return value;
}

}  // namespace optstate::detail
