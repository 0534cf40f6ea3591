#include "formats/dcp/dcp.hpp"
#include "formats/huggingface/folder.hpp"
#include "formats/huggingface/folder_writer.hpp"
#include "formats/layouts/python_layout.hpp"
#include "formats/native/native.hpp"
#include "formats/registry.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/sharded/sharded_files.hpp"
#include "formats/torch/module_archive.hpp"
#include "formats/torch/torch_files.hpp"

namespace optstate::detail {
namespace {

using ToRead = Format::ToRead;
using ToWrite = Format::ToWrite;

Document from_tree(Value root, const ToRead& in) {
  if (in.dicts == OptimizerDicts::to_tables) return document_of(std::move(root));
  Document document;
  document.insert(kRootEntry, std::move(root));
  return document;
}

Write native_writer(ToWrite&& out) {
  const auto image = std::make_shared<NativeImage>(out.document, out.labels);
  return [image, path = std::move(out).location](const WorkOptions& work) {
    image->replace(path, work);
  };
}

Write torch_writer(ToWrite&& out) {
  require_plain_tensors(out.document);
  Value root = root_of(out.document);
  return [root = std::move(root), path = std::move(out).location](const WorkOptions& work) {
    ZipImage image;
    add_torch_zip(image, root);
    image.replace(path, work);
  };
}

template <void (*kWrite)(const Location&, const Document&, const WorkOptions&)>
Write plain_writer(ToWrite&& out) {
  require_plain_tensors(out.document);
  return [kept = std::move(out)](const WorkOptions& work) {
    kWrite(kept.location, kept.document, work);
  };
}

}  // namespace

constexpr Format Format::native{
    .name = "optstate",
    .has_magic = [](auto start) { return kMagic.starts_with(start.substr(0, kMagic.size())); },
    .read = [](const ToRead& in) { return read_native(in.file); },
    .option = FileFormat::optstate,
    .extensions = {".optstate"},
    .writer = native_writer,
    .holds_labels = true};

constexpr Format Format::sharded{.name = "optstate sharded",
                                 .has_index = is_sharded,
                                 .set = &kShardedSet,
                                 .read =
                                     [](const ToRead& in) {
                                       require_no_dcp_beside(in.location);
                                       return read_shard_manifest(in.location);
                                     },
                                 .holds_labels = true};

std::span<const Format> all_formats() {
  static constexpr auto kTable = std::to_array<Format>({
      Format::native,
      Format::sharded,
      {.name = "torch zip",
       .has_magic = [](auto start) { return start.starts_with("PK\x03\x04"); },
       .read =
           [](const ToRead& in) {
             return from_tree(read_torch_zip(in.file, {0, in.file->size()}), in);
           },
       .option = FileFormat::torch,
       .extensions = {".pt", ".pth", ".ckpt", ".bin"},
       .writer = torch_writer},
      {.name = "safetensors",
       .has_magic =
           [](auto start) { return start.size() > 8 && start[7] == '\0' && start[8] == '{'; },
       .read = [](const ToRead& in) { return read_safetensors(in.file); },
       .option = FileFormat::safetensors,
       .extensions = {".safetensors"},
       .writer = plain_writer<write_safetensors>},
      {.name = "torch legacy",
       .has_magic =
           [](auto start) {
             return start[0] == '\x80' && start.find(kLegacyMagic) != std::string::npos;
           },
       .read = [](const ToRead& in) { return from_tree(read_torch_legacy(in.file), in); }},
      {.name = "dcp",
       .has_index = is_dcp,
       .set = &kDcpSet,
       .read = [](const ToRead& in) { return from_tree(read_dcp(in.location), in); },
       .option = FileFormat::dcp,
       .writer = plain_writer<write_dcp>,
       .keys_are_text = true},
      {.name = "huggingface",
       .has_magic = starts_as_json,
       .has_index = is_weights_folder,
       .set = &kWeightsSet,
       .read =
           [](const ToRead& in) {
             return in.file ? read_indexed_weights(in.location.parent(), read_weight_map(*in.file))
                            : read_weights_folder(in.location);
           }},
      // It is read as a torch zip.
      {.name = "libtorch",
       .option = FileFormat::libtorch,
       .writer = plain_writer<write_module_archive>},
  });
  return kTable;
}

}  // namespace optstate::detail
