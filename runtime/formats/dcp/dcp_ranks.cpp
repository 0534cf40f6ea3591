#include "formats/dcp/dcp_ranks.hpp"

#include <ATen/ops/empty.h>

#include "formats/byte_cursor.hpp"
#include "formats/native/native.hpp"
#include "formats/sharded/sharded_files.hpp"
#include "formats/torch/torch_files.hpp"
#include "state/packed.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

constexpr const char* kDcpItemsEntry = "optstate.dcp";
constexpr std::size_t kDcpSealBytes = sizeof(std::uint32_t) + kDcpSeal.size();

std::string dcp_data_name(int rank, int number, const std::string& id) {
  return c10::str("__", rank, "_", number, ".", id, ".distcp");
}

// The name ties it to one `.metadata`, so it lapses once another program rewrites that.
std::string manifest_name_for(std::string_view seal) {
  return c10::str(kDcpManifestStart, ByteCursor(seal, "the checksum").read<std::uint32_t>(),
                  ".optstate");
}

// Checks need the value of a step count, so such a tensor stays in the rank's file.
bool becomes_item(const Value& tensor) {
  const TensorInfo info = *info_of(tensor);
  return !info.sparse && info.numel() != 1;
}

Stored item_tensor(const Map& item, const std::shared_ptr<Input>& file) {
  const std::vector<std::int64_t> shape = unpacked(item.at("shape"));
  const std::vector<std::int64_t> strides = unpacked(item.at("strides"));
  const auto number = [&](const char* key) {
    return static_cast<std::uint64_t>(item.at(key).as<std::int64_t>());
  };
  const at::ScalarType dtype = dtype_named(item.at("dtype").as<std::string>());
  if (shape.size() != strides.size()) fail(Code::bad_format, "an item's strides are malformed");
  const Block data{number("offset"), checked_byte_span(dtype, shape, strides), number("crc32")};
  if (data.offset > file->size() || data.size > file->size() - data.offset)
    fail(Code::damaged, file->part_name, " is truncated: it has ", file->size(), " bytes");
  return std::make_shared<StoredTensor>(StoredTensor{
      dtype,
      {},
      Dims(shape.begin(), shape.end()),
      Dims(strides.begin(), strides.end()),
      std::make_shared<Payload>(
          Payload{file, Checksum::crc32, {data}, {}, {number("zip_offset"), number("zip_size")}}),
      data.offset});
}

}  // namespace

NameSet dcp_rank_files(int rank, const std::string& id) {
  return {dcp_data_name(rank, 0, id), rank_file_name(rank, id)};
}

std::uint64_t write_dcp_rank(const Location& directory, int rank, const std::string& id,
                             Document document, const WorkOptions& work) {
  require_plain_tensors(document);
  ZipImage data;
  List items;
  replace_tensors(document, [&](const Value& tensor) -> Value {
    if (!becomes_item(tensor)) return tensor;
    const TensorInfo info = *info_of(tensor);
    const Block zip = add_torch_zip(data, tensor);
    items.emplace_back(Map{{"dtype", dtype_name(info.dtype)},
                           {"shape", packed(info.shape)},
                           {"strides", packed(dense_strides(info.shape, strides_of(tensor)))},
                           {"zip_offset", zip.offset},
                           {"zip_size", zip.size}});
    return at::empty({0, std::ssize(items) - 1});  // Its shape is the item's number.
  });
  const std::string name = dcp_data_name(rank, 0, id);
  data.replace(directory.part(name), work);
  for (std::size_t i = 0; i < items.size(); ++i) {
    items[i].as<Map>().insert("offset", data.tensors()[i].offset);
    items[i].as<Map>().insert("crc32", data.tensors()[i].checksum);
  }
  if (!document.insert(kDcpItemsEntry, Value(Map{{"file", name}, {"items", std::move(items)}})))
    fail(Code::usage, "the name ", kDcpItemsEntry, " is reserved");
  return NativeImage(document, {})
      .replace(directory.part(rank_file_name(rank, id)), {work.max_threads, {}, work.checks})
      .checksum;
}

void attach_dcp_items(Document& document, const Location& directory,
                      const std::shared_ptr<OpenFiles>& pool) {
  Value* const entry = std::get_if<Value>(document.find(kDcpItemsEntry));
  if (entry == nullptr) return;
  const Map table = std::move(entry->as<Map>());
  document.erase(kDcpItemsEntry);
  const auto& name = table.at("file").as<std::string>();
  std::shared_ptr<Input> file;
  naming_file(name, [&] { file = directory.open_part(name, pool); });
  const List& items = table.at("items").as<List>();
  replace_tensors(document, [&](const Value& tensor) -> Value {
    if (!becomes_item(tensor)) return tensor;
    const at::IntArrayRef shape = info_of(tensor)->shape;
    if (shape.size() != 2 || shape[1] >= std::ssize(items))
      fail(Code::bad_format, "a tensor has no item in ", name);
    return item_tensor(items[shape[1]].as<Map>(), file);
  });
}

void commit_dcp_ranks(const Location& directory, FileSet& files, const Document& manifest,
                      const Document& whole) {
  const std::string id = id_of_document(manifest);
  NameSet parts{dcp_data_name(0, 1, id)};
  const std::string metadata = write_dcp_data(directory, *parts.begin(), whole, {});
  const std::string manifest_name =
      manifest_name_for(std::string_view(metadata).substr(metadata.size() - kDcpSealBytes));
  NativeImage(manifest, {}).replace(directory.part(manifest_name), {});
  parts.insert(manifest_name);
  for (int rank = 0; rank < rank_count_of_document(manifest); ++rank)
    parts.merge(dcp_rank_files(rank, id));
  files.commit(parts, [&] { (directory / kDcpMetadata).replace(metadata); });
}

std::optional<Opened> as_written_by_ranks(const Opened& dcp) {
  if (dcp.format.set != &kDcpSet) return std::nullopt;
  const std::shared_ptr<Input> metadata = (dcp.location / kDcpMetadata).open_if_there();
  if (!metadata || metadata->size() < kDcpSealBytes) return std::nullopt;
  const std::string seal = metadata->read_text(metadata->size() - kDcpSealBytes, kDcpSealBytes);
  const std::string name = manifest_name_for(seal);
  if (!seal.ends_with(kDcpSeal) || !(dcp.location / name).is_taken()) return std::nullopt;
  Opened sharded{Format::sharded, {}, dcp.location};
  naming_file(name, [&] { sharded.document = read_native(dcp.location.open_part(name)); });
  return sharded;
}

}  // namespace optstate::detail
