#include "storage/packed_file.hpp"

#include <algorithm>

#include "state/failure.hpp"

namespace optstate::detail {

PackedFile::PackedFile(std::shared_ptr<Input> file, std::vector<Chunk> chunks)
    : file_(std::move(file)), chunks_(std::move(chunks)) {
  part_name = file_->part_name;
  is_compressed = true;
}

const PackedFile::Chunk& PackedFile::chunk_at(std::uint64_t offset) const {
  return *std::ranges::upper_bound(chunks_, offset, {},
                                   [](const Chunk& chunk) { return chunk.plain.end(); });
}

void PackedFile::read_with(Cache /*cache*/, std::uint64_t offset, std::span<std::byte> out) const {
  require_inside(offset, out.size());
  while (!out.empty()) {
    const Chunk& chunk = chunk_at(offset);
    const std::size_t count = std::min(out.size(), chunk.plain.end() - offset);
    std::copy_n(bytes_of(chunk)->data() + (offset - chunk.plain.offset), count, out.data());
    offset += count;
    out = out.subspan(count);
  }
}

PackedFile::Bytes PackedFile::bytes_of(const Chunk& chunk) const {
  std::unique_lock lock(mutex_);
  for (const auto& [thread, kept] : latest_) {
    if (kept.first == &chunk) return kept.second;
  }
  lock.unlock();
  std::vector<std::byte> bytes(chunk.stored.size);
  file_->read(chunk.stored.offset, bytes);
  if (chunk.stored.size < chunk.plain.size) {
    const auto stored = std::exchange(bytes, std::vector<std::byte>(chunk.plain.size));
    if (const Unpacked result = Unpacker().unpack(stored, bytes); result != Unpacked::whole)
      fail(Code::damaged, "it is damaged: ", damage_text(*file_, chunk.stored, result));
  }
  Bytes shared = std::make_shared<const std::vector<std::byte>>(std::move(bytes));
  lock.lock();
  latest_[std::this_thread::get_id()] = {&chunk, shared};
  return shared;
}

std::string damage_text(const Input& file, const Block& stored, Unpacked fault) {
  const std::string bytes = c10::str("bytes ", stored.offset, " to ", stored.end(),
                                     file.part_name.empty() ? "" : " of " + file.part_name);
  return fault == Unpacked::wrong_size ? bytes + " do not decompress to the size that they claim"
                                       : "the checksum of " + bytes + " differs";
}

}  // namespace optstate::detail
