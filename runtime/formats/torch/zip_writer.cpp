#include <algorithm>
#include <cstring>

#include "formats/byte_cursor.hpp"
#include "formats/crc_pass.hpp"
#include "formats/torch/zip.hpp"

namespace optstate::detail {
namespace {

using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

constexpr uint16_t kVersionWithZip64 = 45;

constexpr uint64_t kCrcInHeader = 14;
constexpr uint64_t kCrcInRecord = 16;

struct WrittenEntry {
  std::string name;
  uint64_t header_offset;  // From the start of its zip.
  Block data;
};

// The fields that a local header and a directory record have in common.
void append_common(std::string& out, const WrittenEntry& entry, std::size_t extra_size) {
  constexpr uint16_t kFirstOfJanuary1980 = 0x21;
  append_number<uint16_t>(out, kVersionWithZip64);
  out.append(6, '\0');  // Flags, method and time.
  append_number<uint16_t>(out, kFirstOfJanuary1980);
  append_number<uint32_t>(out, entry.data.checksum);
  for (int i = 0; i < 2; ++i)
    append_number<uint32_t>(out, std::min<uint64_t>(entry.data.size, kZipSeeZip64));
  append_number<uint16_t>(out, entry.name.size());
  append_number<uint16_t>(out, extra_size);
}

std::string zip64_field(std::initializer_list<uint64_t> numbers) {
  std::string data;
  for (const uint64_t number : numbers) {
    if (number >= kZipSeeZip64) append_number<uint64_t>(data, number);
  }
  if (data.empty()) return data;
  std::string field;
  append_number<uint16_t>(field, 1);
  append_number<uint16_t>(field, data.size());
  return field + data;
}

std::string local_header(const WrittenEntry& entry) {
  std::string extra = zip64_field({entry.data.size, entry.data.size}) + "FB";
  const uint64_t unpadded =
      entry.header_offset + kZipLocalHeaderBytes + entry.name.size() + extra.size() + 2;
  const uint64_t padding = round_up(unpadded, 64) - unpadded;
  append_number<uint16_t>(extra, padding);
  extra.append(padding, 'Z');
  std::string out;
  append_number<uint32_t>(out, kZipLocalMark);
  append_common(out, entry, extra.size());
  return out + entry.name + extra;
}

void append_record(std::string& out, const WrittenEntry& entry) {
  const std::string extra = zip64_field({entry.data.size, entry.data.size, entry.header_offset});
  append_number<uint32_t>(out, kZipCentralMark);
  append_number<uint16_t>(out, kVersionWithZip64);
  append_common(out, entry, extra.size());
  out.append(10, '\0');  // Comment, disk and attributes.
  append_number<uint32_t>(out, std::min<uint64_t>(entry.header_offset, kZipSeeZip64));
  out += entry.name + extra;
}

// What follows a directory of `count` records and `size` bytes.
void append_end(std::string& out, uint64_t count, uint64_t size, uint64_t offset) {
  append_number<uint32_t>(out, kZipEnd64Mark);
  append_number<uint64_t>(out, 44);
  for (int i = 0; i < 2; ++i) append_number<uint16_t>(out, kVersionWithZip64);
  out.append(8, '\0');
  for (const uint64_t number : {count, count, size, offset}) append_number<uint64_t>(out, number);
  append_number<uint64_t>(out, kZipLocatorMark);  // And disk 0.
  append_number<uint64_t>(out, offset + size);
  append_number<uint32_t>(out, 1);
  append_number<uint64_t>(out, kZipEndMark);  // And disks 0.
  for (int i = 0; i < 2; ++i) append_number<uint16_t>(out, std::min<uint64_t>(count, 0xFFFF));
  for (const uint64_t number : {size, offset})
    append_number<uint32_t>(out, std::min<uint64_t>(number, kZipSeeZip64));
  append_number<uint16_t>(out, 0);
}

}  // namespace

void ZipImage::flush() {
  pending_.shrink_to_fit();
  image_.append(std::exchange(pending_, {}));
}

Block ZipImage::add_zip(std::vector<std::pair<std::string, Extent>> entries) {
  const auto end = [&] { return image_.size() + pending_.size(); };
  if (pending_.size() > kChunkBytes) flush();
  pending_.append(round_up(end(), 64) - end(), '\0');
  const uint64_t start = end();
  const std::size_t first_tensor = tensors_.size();
  std::string records;
  for (auto& [name, extent] : entries) {
    const Bytes* const bytes = extent.source.get_if<Bytes>();
    const WrittenEntry entry{std::move(name),
                             end() - start,
                             {.size = extent.size, .checksum = bytes ? crc32_of(bytes->data) : 0}};
    if (!bytes) crc_fields_.push_back({end() + kCrcInHeader, records.size() + kCrcInRecord});
    append_record(records, entry);
    pending_ += local_header(entry);
    if (bytes) {
      pending_ += bytes->data;
      continue;
    }
    flush();
    tensors_.push_back({end(), extent.size});
    image_.append(std::move(extent));
  }
  for (auto& fields : std::span(crc_fields_).subspan(first_tensor)) fields[1] += end();
  append_end(records, entries.size(), records.size(), end() - start);
  pending_ += records;
  return {start, end() - start};
}

void ZipImage::replace(const Location& target, const WorkOptions& work) {
  flush();
  image_.chunks.clear();
  image_.cut_evenly();
  const auto for_each_field = [&](const std::vector<uint32_t>& crcs, const auto& enter) {
    for (std::size_t i = 0; i < crcs.size(); ++i) {
      tensors_[i].checksum = crcs[i];
      for (const uint64_t offset : crc_fields_[i])
        enter(offset, std::as_bytes(std::span(&crcs[i], 1)));
    }
  };
  target.replace(image_.size(), [&](Output& file) {
    const auto write = [&] {
      // Through the page cache, since the CRCs may have to be put in afterwards.
      return render_with_crcs(
          image_, tensors_, bound_for(file, Bound::by_cpu), work,
          [&](std::size_t i, auto bytes) { file.write(image_.chunks[i].offset, bytes); });
    };
    if (!file.is_remote()) return for_each_field(write(), std::bind_front(&Output::write, &file));
    // A header stands before its data, and cannot be sent again.
    const std::vector<uint32_t> crcs =
        render_with_crcs(image_, tensors_, Bound::by_cpu, {.max_threads = work.max_threads});
    for_each_field(crcs, [&](uint64_t offset, std::span<const std::byte> crc) {
      Extent& extent =
          *std::prev(std::ranges::upper_bound(image_.extents, offset, {}, &Extent::offset));
      std::memcpy(&extent.source.as<Bytes>().data[offset - extent.offset], crc.data(), crc.size());
    });
    if (write() != crcs) refuse_changed_tensors();
  });
}

}  // namespace optstate::detail
