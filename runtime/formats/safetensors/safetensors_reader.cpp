#include <charconv>

#include "formats/byte_cursor.hpp"
#include "formats/element_reader.hpp"
#include "formats/safetensors/json_structure.hpp"
#include "formats/safetensors/layout.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/torch/pickle_opcodes.hpp"

namespace optstate::detail {
namespace {

std::optional<std::uint32_t> crc_at(std::string_view text, std::size_t offset) {
  if (text.size() < offset + kCrcDigits) return std::nullopt;
  std::uint32_t crc = 0;
  const char* const end = text.data() + offset + kCrcDigits;
  return std::from_chars(end - kCrcDigits, end, crc, 16).ptr == end ? std::optional(crc)
                                                                    : std::nullopt;
}

// Whether the header is still as optstate wrote it. Throws Error if it is damaged.
bool is_sealed(std::string_view text) {
  if (!text.starts_with("{\t")) return false;
  const bool is_intact = text.size() >= kSealedFrom &&
                         crc_at(text, kSealedStart.size()) == crc32_of(text.substr(kSealedFrom));
  const bool is_ours = text.starts_with(kSealedStart);
  if (is_ours != is_intact) fail(Code::damaged, "its header is damaged: its checksum differs");
  return is_ours;
}

// A tensor of a dtype that libtorch lacks is given as bytes, and described in `unreadable`.
Dict<StoredTensor> read_tensors(const Json& header, std::uint64_t data_start,
                                const std::shared_ptr<Payload>& payload,
                                Dict<std::string>& unreadable) {
  std::vector<std::pair<std::string, StoredTensor>> tensors;
  const std::uint64_t data_size = payload->file->size() - data_start;
  for (const auto& [name, entry] : header.items()) {
    if (name == kMetadataKey) continue;
    const std::string code = entry.at("dtype");
    const auto* const known = std::ranges::find(kDtypeCodes, code, &DtypeCode::code);
    std::optional<at::ScalarType> dtype =
        known == kDtypeCodes.end() ? std::nullopt : find_dtype(known->dtype);
    auto shape = entry.at("shape").get<std::vector<std::int64_t>>();
    const auto [begin, end] = entry.at("data_offsets").get<std::array<std::uint64_t, 2>>();
    const bool is_ragged = code == kNibbleCode && (shape.empty() || shape.back() % 2 != 0);
    if (is_ragged) dtype.reset();
    if (dtype && code == kNibbleCode) shape.back() /= 2;
    if (!dtype) {
      unreadable.insert(name, "a tensor of dtype " + code +
                                  (is_ragged ? " with rows that end inside a byte" : ""));
      shape = {static_cast<std::int64_t>(std::min(end - begin, data_size))};
    }
    const StoredTensor stored{dtype.value_or(at::kByte),      {},      {shape.begin(), shape.end()},
                              Dims(row_major_strides(shape)), payload, data_start + begin};
    if (end > data_size || begin > end || end - begin != stored.byte_span()) {
      raise({.code = Code::damaged,
             .path = {name},
             .message = end > data_size ? "lies past the end: the file is truncated"
                                        : "has a size that does not fit its shape"});
    }
    tensors.emplace_back(name, stored);
  }
  std::ranges::stable_sort(tensors, {}, [](const auto& entry) { return entry.second.offset; });
  Dict<StoredTensor> by_name;
  std::uint64_t next = data_start;
  for (auto& [name, stored] : tensors) {
    if (const std::uint64_t size = stored.byte_span(); size > 0) {
      if (stored.offset != next)
        raise({.code = Code::damaged,
               .path = {name},
               .message = "overlaps another tensor, or follows a gap"});
      add_runs(payload->blocks, {next, size});
      next += size;
    }
    by_name.insert(name, std::move(stored));
  }
  if (next != payload->file->size()) fail(Code::damaged, "it has bytes after its last tensor");
  return by_name;
}

// The tensor as it was before the writer gave it one more dimension, if it did.
void take_from_carrier(StoredTensor& stored, at::ScalarType dtype) {
  if (stored.dtype == dtype || stored.dtype != carrier_of(dtype) || stored.shape.empty()) return;
  // Bytes in place of such a dtype are another program's cast.
  if (is_real_number_dtype(dtype)) return;
  const std::size_t parts = c10::elementSize(dtype) / c10::elementSize(stored.dtype);
  if (std::cmp_not_equal(stored.shape.back(), parts)) return;
  stored.shape.pop_back();
  stored.strides = row_major_strides(stored.shape);
  stored.dtype = dtype;
}

Document read_document_of(std::string_view text, const std::shared_ptr<Input>& file) {
  const bool has_crcs = is_sealed(text);
  const Json header = parse_json(text);
  const auto payload =
      std::make_shared<Payload>(Payload{file, has_crcs ? Checksum::crc32 : Checksum::none});
  Dict<std::string> unreadable;
  const Dict<StoredTensor> tensors = read_tensors(header, 8 + text.size(), payload, unreadable);
  for (std::size_t i = 0; has_crcs && i < payload->blocks.size(); ++i)
    payload->blocks[i].checksum = crc_at(text, kSealedFrom + (i * kCrcDigits)).value_or(0);

  ElementReader elements;
  std::vector<Value> found(tensors.size());  // Kept, so that tied tensors stay one.
  bool fits = true;
  const TensorFinder find = [&](const std::string& name, at::ScalarType dtype,
                                at::IntArrayRef strides) -> Value {
    if (!tensors.contains(name)) {
      fits = false;
      return {};
    }
    Value& value = found[tensors.position(name)];
    if (!value.is<None>()) return value;
    if (const std::string* what = unreadable.find(name))
      return value = Object{kMarkerModule, "unsupported", Object::Form::call, {*what}};
    StoredTensor stored = tensors.at(name);
    take_from_carrier(stored, dtype);
    const auto block = std::ranges::lower_bound(payload->blocks, stored.offset, {}, &Block::offset);
    if (block != payload->blocks.end()) stored.element = elements.element_of(stored, *block);
    return value =
               with_recorded_strides(std::make_shared<StoredTensor>(std::move(stored)), strides);
  };
  const auto metadata = header.find(kMetadataKey);
  if (metadata != header.end() && metadata->contains(kStructureKey)) {
    Document document = document_of_structure(
        parse_json(metadata->at(kStructureKey).get_ref<const std::string&>()), find);
    if (fits && std::ranges::none_of(found, &Value::is<None>)) return document;
    // Only in a file that once had checksums is this known to be another program's doing.
    if (has_crcs || !metadata->contains(kCrcsKey)) {
      fail(Code::bad_format, "its tensors are not those that its metadata key '", kStructureKey,
           "' lists; if you changed them, save them without that key");
    }
  }
  Map plain;
  for (const auto& [name, stored] : tensors) plain.insert(name, find(name, stored.dtype, {}));
  return {{kRootEntry, Value(std::move(plain))}};
}

}  // namespace

Document read_safetensors(const std::shared_ptr<Input>& file) {
  const auto size = ByteCursor(file->read_text(0, 8), "the header").read<std::uint64_t>();
  if (size > kLargestHeader)
    fail(Code::limit, "its safetensors header is larger than ", kLargestHeader, " bytes");
  try {
    return read_document_of(file->read_text(8, size), file);
  } catch (const Json::exception& error) {
    fail(Code::bad_format, "its safetensors header is malformed: ", error.what());
  }
}

}  // namespace optstate::detail
