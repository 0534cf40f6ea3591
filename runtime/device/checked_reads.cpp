#include "device/checked_reads.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <set>

#include "device/gather.hpp"
#include "device/transfer.hpp"
#include "state/failure.hpp"
#include "state/pieces.hpp"
#include "storage/location.hpp"

namespace optstate::detail {

// The blocks of which only a part was wanted. Their other parts are likely to be next.
class RecentBlocks {
 public:
  using Bytes = std::shared_ptr<const std::byte[]>;

  Bytes find(const Block& block) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(kept_, &block, &Kept::first);
    return found == kept_.end() ? nullptr : found->second;
  }
  void keep(const Block& block, Bytes bytes) {
    constexpr std::size_t kMostKept = 64;
    const std::scoped_lock lock(mutex_);
    kept_.emplace_front(&block, std::move(bytes));
    if (kept_.size() > kMostKept) kept_.pop_back();
  }

 private:
  using Kept = std::pair<const Block*, Bytes>;
  std::mutex mutex_;
  std::deque<Kept> kept_;
};

namespace {

// Asked once, since asking starts a readahead. A file's ends were read when it was opened.
bool is_cold(const Input& file) {
  return file.local() != nullptr && !file.local()->is_cached(file.size() / 2);
}

class CheckedInput final : public Input {
 public:
  CheckedInput(std::shared_ptr<Payload> payload, std::shared_ptr<RecentBlocks> recent,
               std::string checkpoint)
      : payload_(std::move(payload)),
        recent_(std::move(recent)),
        checkpoint_(std::move(checkpoint)),
        is_cold_(is_cold(*payload_->file)) {}

  std::uint64_t size() const override { return payload_->file->size(); }

  void read_with(Cache cache, std::uint64_t offset, std::span<std::byte> out) const override {
    const std::vector<Block>& blocks = payload_->blocks;
    for (auto block = std::ranges::upper_bound(blocks, offset, {}, &Block::end); !out.empty();) {
      // No tensor lies between the blocks.
      const bool is_gap = block == blocks.end() || offset < block->offset;
      const std::uint64_t end =
          block == blocks.end() ? offset + out.size() : (is_gap ? block->offset : block->end());
      const std::span<std::byte> part = out.first(std::min(out.size(), end - offset));
      if (is_gap) std::ranges::fill(part, std::byte());
      if (!is_gap) naming_file(checkpoint_, [&] { read_in(*block++, cache, offset, part); });
      offset += part.size();
      out = out.subspan(part.size());
    }
  }

  const File* to_map(std::uint64_t offset, std::uint64_t count) const override {
    const File* const file = payload_->file->local();
    const std::vector<Block>& blocks = payload_->blocks;
    for (auto block = std::ranges::upper_bound(blocks, offset, {}, &Block::end);
         file != nullptr && block != blocks.end() && block->offset < offset + count; ++block)
      naming_file(checkpoint_, [&] { verify_once(*block); });
    return file;
  }

 private:
  void read_in(const Block& block, Cache cache, std::uint64_t offset,
               std::span<std::byte> out) const {
    const bool has_checksum = payload_->checksum != Checksum::none;
    if (payload_->unpack || (has_checksum && block.size > kChunkBytes)) verify_once(block);
    if (payload_->unpack || !has_checksum || block.size > kChunkBytes)
      return payload_->file->read_with(cache, offset, out);
    if (out.size() == block.size) return read_whole(block, is_cold_ ? Cache::bypass : cache, out);
    RecentBlocks::Bytes bytes = recent_->find(block);
    if (!bytes) {
      auto fresh = std::make_unique_for_overwrite<std::byte[]>(block.size);
      read_whole(block, Cache::use, {fresh.get(), block.size});
      recent_->keep(block, bytes = std::move(fresh));
    }
    std::copy_n(bytes.get() + (offset - block.offset), out.size(), out.data());
  }

  void read_whole(const Block& block, Cache cache, std::span<std::byte> out) const {
    payload_->file->read_with(cache, block.offset, out);
    if (checksum_of(payload_->checksum, out) != block.checksum)
      raise(damage_problem({payload_.get(), block}, "it"));
  }

  void verify_once(const Block& block) const {
    const std::scoped_lock lock(mutex_);
    if (verified_.contains(&block)) return;
    verify_now(std::make_shared<StoredTensor>(
        StoredTensor{.shape = {static_cast<std::int64_t>(block.size)},
                     .strides = {1},
                     .payload = payload_,
                     .offset = block.offset}));
    verified_.insert(&block);
  }

  std::shared_ptr<Payload> payload_;
  std::shared_ptr<RecentBlocks> recent_;
  std::string checkpoint_;
  bool is_cold_;
  mutable std::mutex mutex_;
  mutable std::set<const Block*> verified_;
};

}  // namespace

class CheckedReads::Shared : public std::enable_shared_from_this<Shared> {
 public:
  Stored checked(const Stored& tensor, const std::string& name) {
    auto copy = std::make_shared<StoredTensor>(*tensor);
    if (tensor->payload) copy->payload = payload_for(tensor->payload, name);
    if (const auto& parts = tensor->sparse)
      copy->sparse = std::make_shared<StoredSparse>(StoredSparse{
          checked(parts->indices, name), checked(parts->values, name), parts->coalesced});
    if (!tensor->pieces) return copy;
    std::vector<Piece> pieces = *tensor->pieces;
    for (Piece& piece : pieces)
      piece.open = [self = shared_from_this(), open = piece.open, name] {
        return self->checked(open(), name);
      };
    copy->pieces = std::make_shared<const std::vector<Piece>>(std::move(pieces));
    return copy;
  }

 private:
  std::shared_ptr<Payload> payload_for(const std::shared_ptr<Payload>& given,
                                       const std::string& name) {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<Payload>& made = payloads_[given.get()];
    if (!made)
      made = std::make_shared<Payload>(Payload{std::make_shared<CheckedInput>(given, recent_, name),
                                               Checksum::none, given->blocks});
    return made;
  }

  std::mutex mutex_;
  std::map<const Payload*, std::shared_ptr<Payload>> payloads_;
  std::shared_ptr<RecentBlocks> recent_ = std::make_shared<RecentBlocks>();
};

CheckedReads::CheckedReads() : shared_(std::make_shared<Shared>()) {}

Value CheckedReads::of(const Value& tensor, const std::string& checkpoint) const {
  const auto* const stored = tensor.get_if<Stored>();
  return stored != nullptr ? Value(shared_->checked(*stored, checkpoint)) : tensor;
}

void read_run(const Value& tensor, const Path& path, const StoredAs& as, std::uint64_t offset,
              std::span<std::byte> out, Ring& ring) {
  try {
    gather_bytes(tensor, as, offset, out, ring);
  } catch (const Error& error) {
    Problem problem = error.problems().front();
    problem.path = path;
    raise(std::move(problem));
  }
}

}  // namespace optstate::detail
