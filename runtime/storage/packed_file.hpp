#pragma once

#include <map>
#include <mutex>
#include <thread>

#include "storage/chunk_codec.hpp"
#include "storage/payload.hpp"

namespace optstate::detail {

/// The payload of a compressed file, at the offsets that it would have if it were not. Its reads
/// serve `convert`. A load takes whole chunks from stored(), and decompresses them into place.
class PackedFile final : public Input {
 public:
  struct Chunk {
    Block plain;
    Block stored;  // Of the same size if it is stored as it is.
  };

  /// The chunks are in order, with no gaps.
  PackedFile(std::shared_ptr<Input> file, std::vector<Chunk> chunks);

  std::uint64_t size() const override { return chunks_.empty() ? 0 : chunks_.back().plain.end(); }
  void read_with(Cache cache, std::uint64_t offset, std::span<std::byte> out) const override;

  const Input& stored() const { return *file_; }
  const Chunk& chunk_at(std::uint64_t offset) const;

 private:
  using Bytes = std::shared_ptr<const std::vector<std::byte>>;

  Bytes bytes_of(const Chunk& chunk) const;

  std::shared_ptr<Input> file_;
  std::vector<Chunk> chunks_;
  mutable std::mutex mutex_;
  /// Small tensors share a chunk, which each thread would otherwise decompress for each of them.
  mutable std::map<std::thread::id, std::pair<const Chunk*, Bytes>> latest_;
};

/// What is wrong with a run of a file, for a message. It may be one of several files.
std::string damage_text(const Input& file, const Block& stored, Unpacked fault);

}  // namespace optstate::detail
