#include "pipeline/tiers/reused_files.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "state/failure.hpp"
#include "state/size_text.hpp"
#include "storage/location.hpp"
#include "storage/posix/directory.hpp"
#include "storage/posix/os.hpp"

namespace optstate::detail {

namespace fs = std::filesystem;

struct SharedPages {
  SharedPages(const fs::path& path, std::uint64_t least)
      : file(path, O_RDWR), size(2 * least) {  // Address space is free, and files grow.
    void* const start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    if (start == MAP_FAILED) fail_with_errno("mmap");
    ::madvise(start, size, MADV_DONTFORK);
    data = static_cast<std::byte*>(start);
  }
  SharedPages(const SharedPages&) = delete;
  SharedPages& operator=(const SharedPages&) = delete;
  ~SharedPages() { ::munmap(data, size); }

  Descriptor file;
  std::uint64_t size;
  std::byte* data = nullptr;
  std::uint64_t touched = 0;  // The pages below are allocated and mapped.
};

namespace {

// An ordinary store would first read the old bytes, which takes as long as writing the new ones.
void copy_past_cache(std::span<const std::byte> from, std::byte* to) {
#ifdef __x86_64__
  constexpr std::size_t kWidth = sizeof(__m128i);
  if (reinterpret_cast<std::uintptr_t>(to) % kWidth == 0) {
    for (; from.size() >= kWidth; from = from.subspan(kWidth), to += kWidth)
      _mm_stream_si128(reinterpret_cast<__m128i*>(to),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from.data())));
    _mm_sfence();
  }
#endif
  std::ranges::copy(from, to);
}

class ReusedFile final : public Output {
 public:
  ReusedFile(fs::path spare, fs::path target)
      : spare_(std::move(spare)), target_(std::move(target)), draft_(target_.string() + ".part") {
    // Whoever made a hard link wants those bytes to stay.
    if (const auto old = status_of(spare_); old && old->st_nlink > 1) remove_file(spare_);
    if (status_of(spare_)) rename_path(spare_, draft_);
    Descriptor descriptor(draft_, O_RDWR | O_CREAT, 0666);
    if (!descriptor.is_open()) fail_with_errno("creating " + draft_.string());
    file_ = std::make_unique<File>(draft_, std::move(descriptor), O_RDWR);
  }
  ReusedFile(const ReusedFile&) = delete;
  ReusedFile& operator=(const ReusedFile&) = delete;
  ~ReusedFile() override {
    if (file_) quietly([&] { rename_path(draft_, spare_); });
  }

  const fs::path& draft() const { return draft_; }
  bool is_in_memory() const {
    struct statfs system{};
    return ::fstatfs(file_->descriptors()->buffered.get(), &system) == 0 &&
           system.f_type == TMPFS_MAGIC;
  }

  // All the space is claimed first, since a mapping has no way to report a lack of it.
  void resize(std::uint64_t size, std::shared_ptr<SharedPages> pages) {
    pages_ = std::move(pages);
    if (pages_) pages_->touched = std::min(pages_->touched, file_->size());
    try {
      if (!pages_ || pages_->touched < size) file_->reserve(size);
    } catch (const Error& error) {
      fail(Code::io, "the local folder is too full for another ", size_text(size), ": ",
           error.problems().front().message);
    }
    end_at(size);
  }

  void write_with(Cache cache, std::uint64_t offset, std::span<const std::byte> bytes) override {
    written_ += bytes.size();
    if (!pages_) return file_->write(offset, bytes, cache);
    if (offset + bytes.size() > pages_->touched) {
      // One call maps them all, where each would else take a fault.
      constexpr int kPopulateWrite = 23;  // Older headers lack its name.
      const std::uint64_t start = offset - (offset % static_cast<std::uint64_t>(::getpagesize()));
      ::madvise(pages_->data + start, offset + bytes.size() - start, kPopulateWrite);
    }
    copy_past_cache(bytes, pages_->data + offset);
  }

  void publish() override {
    if (written_ < size_) end_at(written_);
    if (pages_) pages_->touched = size_;
    file_->sync_and_close();
    if (!rename_path(draft_, target_))
      fail(Code::io, "the local folder was removed; open the directory again");
    file_.reset();
    sync_directory(target_.parent_path());
  }

 private:
  void end_at(std::uint64_t size) {
    if (::ftruncate(file_->descriptors()->buffered.get(), static_cast<off_t>(size)) != 0)
      fail_with_errno("resizing " + draft_.string());
    size_ = size;
  }

  fs::path spare_;
  fs::path target_;
  fs::path draft_;
  std::unique_ptr<File> file_;
  std::shared_ptr<SharedPages> pages_;
  std::uint64_t size_ = 0;
  std::atomic<std::uint64_t> written_ = 0;
};

}  // namespace

std::unique_ptr<Output> ReusedFiles::output(const fs::path& spare, const fs::path& target,
                                            std::uint64_t size) {
  auto file = std::make_unique<ReusedFile>(spare, target);
  file->resize(size, file->is_in_memory() ? pages_of(file->draft(), size) : nullptr);
  return file;
}

std::shared_ptr<SharedPages> ReusedFiles::pages_of(const fs::path& path, std::uint64_t size) {
  const std::optional<struct stat> status = status_of(path);
  if (!status) fail(Code::io, "the local folder was removed; open the directory again");
  const std::scoped_lock lock(mutex_);
  const auto known = by_inode_.find(status->st_ino);
  if (known != by_inode_.end() && known->second->size >= size) return known->second;
  auto pages = std::make_shared<SharedPages>(path, size);
  return by_inode_[status->st_ino] = std::move(pages);
}

void ReusedFiles::drop_removed() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(by_inode_,
                [](const auto& each) { return each.second->file.status().st_nlink == 0; });
}

}  // namespace optstate::detail
