#include "formats/native/packed_stream.hpp"

#include "state/interruption.hpp"

namespace optstate::detail {

std::unique_ptr<Packer> PackedStream::take(std::size_t chunk) {
  constexpr std::size_t kMostEarly = 32;
  std::unique_lock lock(mutex_);
  wait_interruptibly(moved_, lock, [&] { return chunk == next_ || early_.size() < kMostEarly; });
  if (spare_.empty()) return std::make_unique<Packer>();
  std::unique_ptr<Packer> packer = std::move(spare_.back());
  spare_.pop_back();
  return packer;
}

void PackedStream::put(std::size_t chunk, std::unique_ptr<Packer> packed) {
  std::unique_lock lock(mutex_);
  early_.emplace(chunk, std::move(packed));
  for (; auto node = early_.extract(next_); ++next_) {
    const std::uint64_t offset = std::exchange(end_, end_ + node.mapped()->result().size());
    placed_.emplace_back(offset, std::move(node.mapped()));
  }
  moved_.notify_all();
  while (!placed_.empty()) {
    auto [offset, packer] = std::move(placed_.front());
    placed_.pop_front();
    lock.unlock();
    file_.write_with(cache_, offset, packer->result());
    lock.lock();
    spare_.push_back(std::move(packer));
  }
}

}  // namespace optstate::detail
