#include <numeric>

#include "formats/byte_cursor.hpp"
#include "formats/crc_pass.hpp"
#include "formats/safetensors/json_structure.hpp"
#include "formats/safetensors/layout.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "state/address_index.hpp"
#include "state/limits.hpp"

namespace optstate::detail {
namespace {

Json describe_tensor(const std::string& name, const TensorInfo& info, const Block& place) {
  std::string_view code = code_of_dtype(info.dtype);
  std::vector<std::int64_t> shape = info.shape.vec();
  if (code.empty() || (code == kNibbleCode && shape.empty())) {
    const at::ScalarType carrier = carrier_of(info.dtype);
    code = code_of_dtype(carrier);
    shape.push_back(
        static_cast<std::int64_t>(c10::elementSize(info.dtype) / c10::elementSize(carrier)));
  }
  if (code == kNibbleCode) shape.back() *= 2;
  if (shape.size() > kMaxRank) {
    raise({.code = Code::limit,
           .path = {name},
           .message = c10::str("would have more than ", kMaxRank,
                               " dimensions, since safetensors needs one more for ",
                               dtype_name(info.dtype))});
  }
  return {{"dtype", code}, {"shape", shape}, {"data_offsets", {place.offset, place.end()}}};
}

void append_crc(std::string& text, std::uint32_t crc) {
  for (int shift = 28; shift >= 0; shift -= 4) text += "0123456789abcdef"[(crc >> shift) & 0xFU];
}

// Appends the tensors to `data`, and returns the header from the end of its checksums on.
std::string lay_out(const Document& document, Image& data, std::vector<Block>& runs) {
  DistinctTensors tensors;
  std::vector<std::string> names;
  Json header = {{kMetadataKey, nullptr}};
  const std::string structure =
      structure_of(document, [&](const Value& tensor, const std::string& wanted) {
        const auto [number, is_new] = tensors.add(tensor);
        if (is_new) {
          std::string& name = names.emplace_back(wanted);
          while (header.contains(name)) name += c10::str("#", number);
          header[name] = nullptr;
        }
        return names[number];
      });

  // The format allows no padding, so only this order keeps every tensor aligned.
  std::vector<std::size_t> order(names.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t i) {
    return c10::elementSize(info_of(tensors.all()[i])->dtype);
  });
  for (const std::size_t i : order) {
    data.append(extent_of(tensors.all()[i], /*row_major=*/true));
    const Block place{data.extents.back().offset, data.extents.back().size};
    header[names[i]] = describe_tensor(names[i], *info_of(tensors.all()[i]), place);
    add_runs(runs, place);
  }
  header.erase(kMetadataKey);
  return c10::str(R"(","format":"pt",")", kStructureKey, "\":", Json(structure).dump(),
                  header.empty() ? "}" : "},", header.dump().substr(1));
}

// `rest` is the header from the end of its checksums on.
void write_sealed(const Location& target, Image& data, const std::vector<Block>& runs,
                  std::string rest, const WorkOptions& work) {
  data.cut_evenly();
  const Cache cache = cache_for_writing(data.size());
  const std::uint64_t unpadded = 8 + kSealedFrom + (runs.size() * kCrcDigits) + rest.size();
  const std::uint64_t start = round_up(unpadded, cache == Cache::bypass ? kBlockBytes : 64);
  require_room_in_header(start - 8);
  rest.append(start - unpadded, ' ');

  target.replace(start + data.size(), [&](Output& file) {
    const auto write_header = [&](const std::vector<std::uint32_t>& crcs) {
      std::string covered;
      for (const std::uint32_t crc : crcs) append_crc(covered, crc);
      covered += rest;
      std::string front;
      append_number<std::uint64_t>(front, start - 8);
      append_crc(front += kSealedStart, crc32_of(covered));
      front += covered;
      file.write(0, std::as_bytes(std::span(front)));
    };
    const auto write_data = [&] {
      return render_with_crcs(data, runs, bound_for(file, Bound::by_storage), work,
                              [&](std::size_t i, auto bytes) {
                                file.write_with(cache, start + data.chunks[i].offset, bytes);
                              });
    };
    if (!file.is_sequential()) return write_header(write_data());
    const std::vector<std::uint32_t> crcs =
        render_with_crcs(data, runs, Bound::by_cpu, {.max_threads = work.max_threads});
    write_header(crcs);
    if (write_data() != crcs) refuse_changed_tensors();
  });
}

}  // namespace

void write_safetensors(const Location& target, const Document& document, const WorkOptions& work) {
  Image data;
  std::vector<Block> runs;
  std::string rest;
  try {
    rest = lay_out(document, data, runs);
  } catch (const Json::type_error&) {
    fail(Code::unsupported,
         "it has a name or a string that is not UTF-8, which safetensors cannot hold; save it as "
         ".optstate");
  }
  write_sealed(target, data, runs, std::move(rest), work);
}

void write_plain_safetensors(const Location& target, std::vector<PlainTensor> tensors,
                             const WorkOptions& work) {
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const PlainTensor& each) { return c10::elementSize(each.dtype); });
  Image data;
  std::vector<Block> runs;
  Json header = Json::object();
  for (const auto& [name, dtype, shape, bands] : tensors) {
    const std::uint64_t start = data.size();
    for (const Value& band : bands) data.append(extent_of(band, /*row_major=*/true, dtype));
    const Block place{start, data.size() - start};
    header[name] = describe_tensor(name, {dtype, shape}, place);
    add_runs(runs, place);
  }
  write_sealed(target, data, runs, R"(","format":"pt"},)" + header.dump().substr(1), work);
}

}  // namespace optstate::detail
