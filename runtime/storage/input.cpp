#include "storage/input.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <mutex>

#include "storage/foreign_call.hpp"
#include "storage/reading_pass.hpp"

namespace optstate::detail {
namespace {

class RemoteInput final : public Input {
 public:
  explicit RemoteInput(std::shared_ptr<Source> source)
      : source_(std::move(source)), size_(asking_storage([&] { return source_->size(); })) {}

  std::uint64_t size() const override { return size_; }

  void read_with(Cache cache, std::uint64_t offset, std::span<std::byte> out) const override {
    require_inside(offset, out.size());
    if (out.empty()) return;
    std::unique_lock lock(mutex_);
    if (copy_kept(offset, out)) return;
    if (cache == Cache::use && out.size() <= kRequestBytes) {
      read_ahead(offset, out.size());
      copy_kept(offset, out);
      return;
    }
    kept_.clear();  // The metadata has been read.
    lock.unlock();
    ReadingPass::read(source_, offset, out);
  }

 private:
  struct Run {
    std::uint64_t offset;
    std::string bytes;

    std::uint64_t end() const { return offset + bytes.size(); }
  };

  bool copy_kept(std::uint64_t offset, std::span<std::byte> out) const {
    const auto run = std::ranges::find_if(kept_, [&](const Run& each) {
      return each.offset <= offset && offset + out.size() <= each.end();
    });
    if (run == kept_.end()) return false;
    std::memcpy(out.data(), run->bytes.data() + (offset - run->offset), out.size());
    return true;
  }

  void read_ahead(std::uint64_t offset, std::uint64_t wanted) const {
    constexpr std::size_t kMostRuns = 64;
    const bool follows = !kept_.empty() && offset >= kept_.back().offset &&
                         offset <= kept_.back().end() + (4 * kRequestGapBytes);
    const std::uint64_t ahead = follows ? 2 * kept_.back().bytes.size() : kRequestGapBytes;
    const std::uint64_t count = std::min({std::max(ahead, wanted), kRequestBytes, size_ - offset});
    std::uint64_t held = count;
    for (const Run& run : kept_) held += run.bytes.size();
    for (; held > 2 * kRequestBytes || kept_.size() >= kMostRuns; kept_.pop_front())
      held -= kept_.front().bytes.size();
    Run run{offset, std::string(count, '\0')};
    ReadingPass::read(source_, offset, std::as_writable_bytes(std::span(run.bytes)));
    kept_.push_back(std::move(run));
  }

  std::shared_ptr<Source> source_;
  std::uint64_t size_;
  mutable std::mutex mutex_;
  mutable std::deque<Run> kept_;
};

}  // namespace

void Input::require_inside(std::uint64_t offset, std::size_t count) const {
  if (offset > size() || count > size() - offset) {
    fail(Code::damaged, "the file is truncated: it has ", size(), " bytes, too few for ", count,
         " at offset ", offset);
  }
}

std::string Input::read_text(std::uint64_t offset, std::size_t count) const {
  require_inside(offset, count);
  std::string text(count, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

std::shared_ptr<Input> remote_input(std::shared_ptr<Source> source) {
  return std::make_shared<RemoteInput>(std::move(source));
}

}  // namespace optstate::detail
