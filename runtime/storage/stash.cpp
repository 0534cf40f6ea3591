#include "storage/stash.hpp"

#include "optstate/error.hpp"
#include "storage/posix/room.hpp"

namespace optstate::detail {

std::byte* Stash::memory_for(std::size_t size) {
  constexpr std::size_t kSlabBytes = 8 * kRequestBytes;
  const std::scoped_lock lock(mutex_);
  if (size > free_.size()) {
    if (!slabs_.empty() && !has_spare_memory(kSlabBytes)) return nullptr;
    try {
      free_ = {slabs_.emplace_back(kSlabBytes).data(), kSlabBytes};
    } catch (const Error&) {
      return nullptr;
    }
    if (slabs_.size() > 1 || size >= kHugePageBytes) slabs_.back().use_huge_pages(kSlabBytes);
  }
  return std::exchange(free_, free_.subspan(round_up(size, 64))).data();
}

std::optional<std::uint64_t> Stash::write(std::span<const std::byte> bytes) {
  try {
    std::unique_lock lock(mutex_);
    if (!folder_) folder_ = temporary_folder_on_disk();
    if (!has_spare_disk(bytes.size(), *folder_)) return std::nullopt;
    if (file_ == nullptr) file_ = File::scratch(*folder_);
    const std::uint64_t offset = std::exchange(end_, end_ + round_up(bytes.size(), kBlockBytes));
    lock.unlock();
    file_->write(offset, bytes, Cache::bypass);
    return offset;
  } catch (const Error&) {
    return std::nullopt;  // The store still has them.
  }
}

}  // namespace optstate::detail
