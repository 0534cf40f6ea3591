#include "formats/native/native.hpp"

#include <atomic>
#include <cmath>
#include <cstring>

#include "formats/native/manifest.hpp"
#include "state/failure.hpp"
#include "state/limits.hpp"
#include "storage/packed_file.hpp"

namespace optstate::detail {
namespace {

std::uint64_t checksum_of_front(std::span<const std::byte> front) {
  return checksum_of(Checksum::xxh3, front.subspan(Header::kChecksummedFrom));
}

void check_sizes(const Header& header, const Input& file) {
  if (header.manifest_size > kMaxManifestBytes || header.payload_size > (std::uint64_t{1} << 60U) ||
      header.chunk_count > header.payload_size / kBlockBytes ||
      header.chunk_count > kMaxManifestBytes / sizeof(Header::Chunk)) {
    fail(Code::damaged, "the header is damaged: it gives impossible sizes");
  }
  const std::uint64_t expected = header.payload_offset() + header.payload_size;
  if (file.size() != expected) {
    raise(mismatch(
        Code::damaged, {},
        file.size() < expected ? "the file is truncated: it has" : "the file is too long: it has",
        counted(file.size(), "byte"), std::to_string(expected)));
  }
}

// A flipped bit in the version must not pass for a newer file: a resume skips only damage.
bool has_damaged_version(Header header, const Input& file) {
  try {
    check_sizes(header, file);
  } catch (const Error&) {
    return false;
  }
  std::string front = file.read_text(0, header.payload_offset());
  for (header.format_version = kOldestFormatVersion; header.format_version <= kPackedFormatVersion;
       ++header.format_version) {
    std::memcpy(front.data(), &header, sizeof header);
    if (checksum_of_front(std::as_bytes(std::span(front))) == header.checksum) return true;
  }
  return false;
}

void read_front(const Input& file, const Header& header, std::span<std::byte> front) {
  file.read(0, front);
  if (checksum_of_front(front) != header.checksum)
    fail(Code::damaged, "the header or the manifest is damaged: its checksum differs");
}

class MemoryOutput final : public Output {
 public:
  explicit MemoryOutput(std::byte* memory) : memory_(memory) {}

  void write_with(Cache /*cache*/, std::uint64_t offset,
                  std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, memory_ + offset);
  }
  void publish() override {}

 private:
  std::byte* memory_;
};

}  // namespace

Header read_header(const Input& file) {
  Header header;
  std::memcpy(&header, file.read_text(0, sizeof header).data(), sizeof header);
  if (std::string_view(header.magic.data(), header.magic.size()) != kMagic)
    fail(Code::bad_format, "it is not an optstate file");
  if (header.format_version < kOldestFormatVersion ||
      header.format_version > kPackedFormatVersion) {
    if (has_damaged_version(header, file))
      fail(Code::damaged, "the header is damaged: its checksum differs");
    fail(Code::wrong_version, "it has format version ", header.format_version,
         ", and this program reads versions ", kOldestFormatVersion, " to ", kPackedFormatVersion,
         "; it is newer, or damaged. Upgrade optstate to read a newer one");
  }
  check_sizes(header, file);
  return header;
}

Labels read_labels(const Input& file) {
  const Header header = read_header(file);
  const bool is_compressed = header.format_version == kPackedFormatVersion;
  if (header.has_score == 0 && header.non_finite == 0) return {.is_compressed = is_compressed};
  const Mapping memory(header.payload_offset());
  read_front(file, header, {memory.data(), memory.size()});
  const bool has_score = header.has_score != 0 && !std::isnan(header.score);
  return {
      has_score ? std::optional(header.score) : std::nullopt, header.non_finite, {}, is_compressed};
}

Document read_native(const std::shared_ptr<Input>& file) {
  const Header header = read_header(*file);
  const Mapping memory(header.payload_offset());
  memory.use_huge_pages(memory.size());
  const std::span<std::byte> front(memory.data(), memory.size());
  read_front(*file, header, front);

  const auto payload = std::make_shared<Payload>(Payload{file, Checksum::xxh3});
  const bool is_packed = header.format_version == kPackedFormatVersion;
  std::vector<PackedFile::Chunk> packed;
  std::uint64_t offset = header.payload_offset();
  std::uint64_t stored = offset;
  for (std::uint64_t i = 0; i < header.chunk_count; ++i) {
    Header::Chunk chunk{};
    std::memcpy(&chunk, &front[header.chunk_table_offset() + (i * sizeof chunk)], sizeof chunk);
    if (chunk.size == 0 || chunk.size > kChunkBytes || chunk.size % kBlockBytes != 0) {
      fail(Code::bad_format, "chunk ", i, " has the impossible size ", chunk.size);
    }
    if (chunk.packed_size >= (is_packed ? chunk.size : 1) || chunk.packed_size % kBlockBytes != 0)
      fail(Code::bad_format, "chunk ", i, " has the impossible compressed size ",
           chunk.packed_size);
    payload->blocks.push_back({offset, chunk.size, chunk.checksum});
    if (is_packed) packed.push_back({payload->blocks.back(), {stored, chunk.stored_size()}});
    offset += chunk.size;
    stored += chunk.stored_size();
  }
  if (stored != file->size()) fail(Code::bad_format, "the chunks do not add up to the payload");
  if (is_packed) {
    const auto plain = std::make_shared<PackedFile>(file, std::move(packed));
    payload->file = plain;
    payload->packed = plain.get();
  }
  return decode_manifest(front.subspan(sizeof header, header.manifest_size), payload);
}

NativeImage::NativeImage(const Document& document, const Labels& labels) {
  FilePlan plan = labels.plan ? std::move(*labels.plan) : plan_file(document, labels.watched);
  manifest_ = std::move(plan.manifest);
  payload_ = std::move(plan.payload);
  health_ = std::move(plan.health);
  if (payload_.chunks.size() > kMaxManifestBytes / sizeof(Header::Chunk))
    fail(Code::limit, "it is too large for one file; shard it");
  header_ = {.format_version = labels.is_compressed ? kPackedFormatVersion : kFormatVersion,
             .manifest_size = manifest_.size(),
             .chunk_count = payload_.chunks.size(),
             .payload_size = payload_.chunks.empty() ? 0 : payload_.chunks.back().end(),
             .non_finite = labels.non_finite};
  if (labels.score && !std::isnan(*labels.score)) {
    header_.has_score = 1;
    header_.score = *labels.score;
  }
  kMagic.copy(header_.magic.data(), kMagic.size());
  if (labels.is_compressed) widths_ = float_widths(payload_);
}

void NativeImage::detach_into(std::byte* memory, const WorkOptions& work) {
  render_into(payload_, memory, work);
  payload_.extents.clear();
  detached_ = memory;
}

void NativeImage::visit_chunks(Bound bound, const WorkOptions& work, const ChunkSink& visit) const {
  if (detached_ == nullptr) return render(payload_, bound, work, visit);
  const std::vector<Block>& chunks = payload_.chunks;
  run_workers(chunks.size(), bound, work, 0, payload_size(), [&](TaskQueue& queue) {
    for (auto next = queue.next(0); next; next = queue.next(chunks[*next].size))
      visit(*next, {detached_ + chunks[*next].offset, chunks[*next].size});
  });
}

void NativeImage::seal(Header& header, std::span<std::byte> front) const {
  std::memcpy(front.data(), &header, sizeof header);
  std::memcpy(&front[sizeof header], manifest_.data(), manifest_.size());
  header.checksum = checksum_of_front(front);
  std::memcpy(front.data(), &header, sizeof header);
}

Header NativeImage::write(Output& file, const WorkOptions& work) const {
  const std::uint64_t start = header_.payload_offset();
  const Cache cache = cache_for_writing(size());
  const Mapping memory(start);
  memory.use_huge_pages(start);
  const std::span<std::byte> front(memory.data(), start);

  std::atomic<NonFinite> non_finite = header_.non_finite;
  // Returns whether the table had that entry already.
  const auto enter_chunk = [&](std::size_t i, std::span<const std::byte> bytes) {
    const Header::Chunk chunk{.size = static_cast<std::uint32_t>(bytes.size()),
                              .checksum = checksum_of(Checksum::xxh3, bytes)};
    non_finite |= health_.inspect(payload_.chunks[i].offset, bytes);
    std::byte* const entry = &front[header_.chunk_table_offset() + (i * sizeof chunk)];
    const bool is_known = std::memcmp(entry, &chunk, sizeof chunk) == 0;
    std::memcpy(entry, &chunk, sizeof chunk);
    return is_known;
  };
  Header header = header_;
  const auto write_front = [&] {
    header.non_finite = non_finite;
    seal(header, front);
    file.write_with(cache, 0, front);
  };

  const bool front_goes_first = file.is_sequential();
  if (front_goes_first) {
    visit_chunks(Bound::by_cpu, {.max_threads = work.max_threads}, enter_chunk);
    write_front();
  }
  const Bound bound = bound_for(file, cache == Cache::bypass ? Bound::by_storage : Bound::by_cpu);
  visit_chunks(bound, work, [&](std::size_t i, std::span<const std::byte> bytes) {
    if (!enter_chunk(i, bytes) && front_goes_first) refuse_changed_tensors();
    file.write_with(cache, start + payload_.chunks[i].offset, bytes);
  });
  if (!front_goes_first) write_front();
  return header;
}

Header NativeImage::replace(const Location& target, const WorkOptions& work) const {
  if (header_.format_version == kPackedFormatVersion) return replace_packed(target, work);
  Header header;
  target.replace(size(), [&](Output& file) { header = write(file, work); });
  return header;
}

void NativeImage::write_into(std::byte* memory, const WorkOptions& work) const {
  MemoryOutput output(memory);
  write(output, work);
}

}  // namespace optstate::detail
