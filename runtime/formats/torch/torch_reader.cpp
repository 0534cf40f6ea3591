#include <algorithm>

#include "formats/byte_cursor.hpp"
#include "formats/registry.hpp"
#include "formats/torch/torch_files.hpp"
#include "formats/torch/torch_storage.hpp"
#include "formats/torch/zip.hpp"
#include "state/limits.hpp"
#include "storage/posix/mapping.hpp"

namespace optstate::detail {
namespace {

// Enough of a legacy file's start to hold its five pickles.
std::string legacy_front(const Input& file) {
  const std::uint64_t most = std::min(file.size(), kMaxManifestBytes);
  for (std::uint64_t size = kChunkBytes;; size *= 4) {
    std::string front = file.read_text(0, std::min(size, most));
    try {
      std::string_view rest = front;
      for (int i = 0; i < 5; ++i) const Pickle skipped(rest);
      return front;
    } catch (const Error& error) {
      if (size >= most || error.code() == Code::limit) throw;
    }
  }
}

// Such as Stable-Baselines3's, which holds several files of torch.save.
[[noreturn]] void refuse_other_zip(const ZipReader& zip, std::size_t pickles) {
  std::vector<std::string> names;
  std::vector<std::string> checkpoints;
  for (const auto& [name, member] : zip.members()) {
    names.push_back(name);
    if (format_for(name)) checkpoints.push_back(name);
  }
  fail(Code::bad_format, "it is a zip, but not one of torch.save's: it has ", pickles,
       " entries named data.pkl; ",
       checkpoints.empty() ? "it holds " + last_ones_joined(names)
                           : "unzip it, and name one of " + last_ones_joined(checkpoints));
}

}  // namespace

Value read_torch_zip(const std::shared_ptr<Input>& file, const Block& place) {
  const ZipReader zip(file, place);
  // The top folder has any name, and re-zipping may add more above it.
  std::vector<std::string> folders;
  for (const auto& entry : zip.members()) {
    const std::string& name = entry.first;
    if (name == "data.pkl" || name.ends_with("/data.pkl"))
      folders.push_back(name.substr(0, name.size() - 8));
  }
  if (folders.size() != 1) refuse_other_zip(zip, folders.size());
  const std::string& folder = folders.front();
  if (zip.members().contains(folder + "byteorder") && zip.read(folder + "byteorder") != "little") {
    fail(Code::unsupported, "it was saved on a big-endian machine");
  }
  const std::string bytes = zip.read(folder + "data.pkl");
  std::string_view rest = bytes;
  const std::string prefix = folder + "data/";
  return value_of_pickle(Pickle(rest).root(), [&](std::string_view key) {
    const ZipReader::Member* const member = zip.members().find(prefix + std::string(key));
    if (member == nullptr)
      fail(Code::damaged, "the zip lacks the storage data/", key.substr(0, 40));
    return StorageBytes{member->payload, member->block};
  });
}

Value read_torch_legacy(const std::shared_ptr<Input>& file) {
  // The pickles' lengths are known only once they are read.
  std::optional<Mapping> mapping;
  if (file->local()) mapping.emplace(*file->local());
  const std::string fetched = mapping ? "" : legacy_front(*file);
  const std::string_view front =
      mapping ? std::string_view(reinterpret_cast<const char*>(mapping->data()), mapping->size())
              : fetched;
  std::string_view rest = front;
  const Pickle magic(rest);
  const Pickle version(rest);
  const Pickle system(rest);
  const Pickle object(rest);
  const Pickle keys(rest);
  const Value about = value_of_pickle(system.root(), no_storages);
  if (const Value* little = about.as<Map>().find("little_endian");
      little != nullptr && *little != Value(true)) {
    fail(Code::unsupported, "it was saved on a big-endian machine");
  }

  // The file gives each storage's length in elements, and only the object says of what.
  Dict<std::uint64_t> element_sizes;
  for (const PickleNode& node : object.nodes()) {
    if (node.kind != PickleNode::Kind::persistent) continue;
    const StorageId id = storage_id(node);
    element_sizes.insert(std::string(id.key), c10::elementSize(id.dtype));
  }
  const auto payload = std::make_shared<Payload>(Payload{file});
  Dict<Block> blocks;
  std::uint64_t offset = front.size() - rest.size();
  const Value key_list = value_of_pickle(keys.root(), no_storages);
  for (const Value& key : key_list.as<List>()) {
    const std::uint64_t* const element_size = element_sizes.find(key.as<std::string>());
    if (element_size == nullptr) fail(Code::damaged, "it lists a storage that no tensor uses");
    const auto count = ByteCursor(file->read_text(offset, 8), "a storage").read<std::uint64_t>();
    offset += 8;
    if (count > (file->size() - offset) / *element_size)
      fail(Code::damaged, "the file is truncated inside a tensor");
    const Block block{offset, count * *element_size};
    blocks.insert(key.as<std::string>(), block);
    if (count > 0) payload->blocks.push_back(block);
    offset = block.end();
  }
  return value_of_pickle(object.root(), [&](std::string_view key) {
    if (!blocks.contains(key)) fail(Code::damaged, "it lacks the storage ", key.substr(0, 40));
    return StorageBytes{payload, blocks.at(key)};
  });
}

}  // namespace optstate::detail
