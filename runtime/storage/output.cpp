#include "storage/output.hpp"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>

#include "state/interruption.hpp"
#include "storage/foreign_call.hpp"
#include "storage/posix/mapping.hpp"

namespace optstate::detail {
namespace {

// Each format keeps its checksums at one end of the file or the other.
constexpr std::uint64_t kEndBytes = std::uint64_t{64} << 10U;

class RemoteOutput final : public Output {
 public:
  RemoteOutput(Storage& storage, std::string name, std::unique_ptr<Sink> sink, std::uint64_t size,
               Sized sized)
      : storage_(storage),
        name_(std::move(name)),
        sink_(std::move(sink)),
        size_(size),
        sized_(sized),
        part_size_(asking_storage([&] { return sink_->part_size(); })),
        is_sequential_(asking_storage([&] { return sink_->is_sequential(); })) {
    if (part_size_ == 0) fail(Code::usage, "the storage's part size is zero");
    if (sized == Sized::at_most && is_sequential_)
      fail(Code::usage, "the storage's create_up_to() gave a sequential sink");
    if (size > 0) ends_[0].resize(size <= 2 * kEndBytes ? size : kEndBytes);
    if (size > 2 * kEndBytes && sized == Sized::exactly) ends_[size - kEndBytes].resize(kEndBytes);
  }

  bool is_remote() const override { return true; }
  bool is_sequential() const override { return is_sequential_; }

  void write_with(Cache /*cache*/, std::uint64_t offset,
                  std::span<const std::byte> bytes) override {
    while (!bytes.empty()) {
      const std::uint64_t start = offset / part_size_ * part_size_;
      const auto piece = bytes.first(std::min(bytes.size(), start + part_size_ - offset));
      add_to_part(start, offset - start, piece);
      offset += piece.size();
      bytes = bytes.subspan(piece.size());
    }
  }

  void publish() override {
    if (sized_ == Sized::at_most) end_here();
    if (sent_ != size_) fail(Code::io, "only ", sent_, " of its ", size_, " bytes were written");
    asking_storage([&] { sink_->publish(); });
    if (asking_storage([&] { return sink_->confirms_itself(); })) return;
    const Uninterruptible briefly;
    try {
      if (asking_storage([&] { return is_in_store(); })) return;
    } catch (const Error& error) {
      fail(error.code(), "the store took it, but it cannot be read back: ", error.what());
    }
    fail(Code::io, "the store took it, but does not hold it; it was dropped, or replaced at once");
  }

 private:
  struct Part {
    std::unique_ptr<Mapping> memory;
    std::uint64_t filled = 0;
  };

  void end_here() {
    if (auto last = parts_.extract(sent_))
      send(last.key(), {last.mapped().memory->data(), last.mapped().filled});
    if (parts_.empty()) size_ = sent_;
    for (auto& [offset, bytes] : ends_) bytes.resize(std::min(bytes.size(), size_));
  }

  bool is_in_store() const {
    const std::shared_ptr<Source> stored = storage_.open(name_);
    return stored && stored->size() == size_ && std::ranges::all_of(ends_, [&](const auto& end) {
             std::vector<std::byte> found(end.second.size());
             stored->read(end.first, found);
             return found == end.second;
           });
  }

  void keep_ends(std::uint64_t start, std::span<const std::byte> part) {
    for (auto& [offset, bytes] : ends_) {
      const std::uint64_t first = std::max(start, offset);
      const std::uint64_t last = std::min(start + part.size(), offset + bytes.size());
      if (first < last) std::copy_n(&part[first - start], last - first, &bytes[first - offset]);
    }
  }

  std::unique_ptr<Mapping> take_memory() {
    if (spare_.empty()) return std::make_unique<Mapping>(std::min(part_size_, size_));
    std::unique_ptr<Mapping> memory = std::move(spare_.back());
    spare_.pop_back();
    return memory;
  }

  void add_to_part(std::uint64_t start, std::uint64_t place, std::span<const std::byte> piece) {
    const std::uint64_t whole = std::min(part_size_, size_ - start);
    if (piece.size() == whole) return send(start, piece);
    std::unique_lock lock(mutex_);
    Part& part = parts_[start];
    if (!part.memory) part.memory = take_memory();
    lock.unlock();
    std::ranges::copy(piece, part.memory->data() + place);
    lock.lock();
    part.filled += piece.size();
    if (part.filled < whole) return;
    std::unique_ptr<Mapping> memory = std::move(part.memory);
    parts_.erase(start);
    lock.unlock();
    send(start, {memory->data(), whole});
    lock.lock();
    spare_.push_back(std::move(memory));
  }

  void send(std::uint64_t start, std::span<const std::byte> part) {
    std::unique_lock lock(mutex_);
    if (is_sequential_) wait_interruptibly(moved_, lock, [&] { return sent_ == start; });
    lock.unlock();
    keep_ends(start, part);
    asking_storage([&] { sink_->write(start, part); });
    lock.lock();
    sent_ += part.size();
    moved_.notify_all();
  }

  Storage& storage_;
  std::string name_;
  std::unique_ptr<Sink> sink_;
  std::uint64_t size_;
  Sized sized_;
  std::uint64_t part_size_;
  bool is_sequential_;
  std::mutex mutex_;
  std::condition_variable moved_;
  std::map<std::uint64_t, Part> parts_;  // Those that are partly filled, by offset.
  std::vector<std::unique_ptr<Mapping>> spare_;
  std::uint64_t sent_ = 0;
  std::map<std::uint64_t, std::vector<std::byte>> ends_;  // By offset.
};

}  // namespace

std::unique_ptr<Output> remote_output(Storage& storage, const std::string& name, std::uint64_t size,
                                      Sized sized) {
  auto sink =
      sized == Sized::exactly ? storage.create(name, size) : storage.create_up_to(name, size);
  if (sink == nullptr && sized == Sized::at_most) return nullptr;
  return std::make_unique<RemoteOutput>(storage, name, std::move(sink), size, sized);
}

}  // namespace optstate::detail
