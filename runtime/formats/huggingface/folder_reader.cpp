#include "formats/folder/file_list.hpp"
#include "formats/huggingface/folder.hpp"
#include "formats/layouts/python_layout.hpp"
#include "formats/registry.hpp"
#include "formats/safetensors/json_structure.hpp"
#include "state/walk.hpp"
#include "storage/posix/file.hpp"

namespace optstate::detail {
namespace {

std::optional<std::string> weights_file_in(const Location& directory) {
  const std::vector<std::string> names = directory.list();
  for (const char* single :
       {kSingleWeights, "pytorch_model.bin", "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin"}) {
    for (const std::string& name : {std::string(single), c10::str(single, ".index.json")}) {
      if (std::ranges::binary_search(names, name)) return name;
    }
  }
  return std::nullopt;
}

// attach() keeps the checksums of a framework's files in a list beside them.
void require_intact_if_listed(const Location& directory, const NameSet& names) {
  NameSet others = kListedSet.parts_in(directory);
  if (std::erase_if(others, [&](const std::string& name) { return names.contains(name); }) > 0)
    require_intact_folder(directory, others);
}

}  // namespace

bool is_weights_folder(const Location& directory) { return weights_file_in(directory).has_value(); }

bool starts_as_json(std::string_view start) {
  const std::size_t first = start.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  return first != std::string::npos && start[first] == '{' && start.find('\0') == std::string::npos;
}

Dict<std::string> read_weight_map(const Input& index) {
  if (index.size() > kLargestHeader)
    fail(Code::limit, "it is larger than ", kLargestHeader, " bytes");
  const Json root = parse_json(index.read_text(0, index.size()), "it");
  const auto listed = root.find("weight_map");
  if (listed == root.end() || !listed->is_object() || listed->empty())
    fail(Code::bad_format,
         "it is JSON, but no index of weights: it has no weight_map with tensors");
  Dict<std::string> files;
  for (const auto& [name, file] : listed->items()) {
    if (!file.is_string())
      raise({.code = Code::bad_format, .path = {name}, .message = "has no file's name"});
    require_inside_directory(files[name] = file.get<std::string>());
  }
  return files;
}

Document read_indexed_weights(const Location& directory, const Dict<std::string>& files) {
  NameSet shards;
  for (const auto& [name, file] : files) shards.insert(file);
  require_intact_if_listed(directory, shards);
  const auto pool = std::make_shared<OpenFiles>();
  Map weights;
  Problems problems;
  for (const std::string& shard : shards) {
    collect_problems("", problems, [&] {
      naming_file(shard, [&] {
        Value held = root_of(read_part(directory, shard, pool));
        for (auto& [key, tensor] : held.as<Map>()) {
          const std::string* const file = files.find(key_text(key));
          if (file != nullptr && *file == shard) weights.insert(key_text(key), std::move(tensor));
        }
      });
    });
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  for (const auto& [name, file] : files) {
    if (weights.contains(name)) continue;
    problems.push_back({.code = Code::damaged,
                        .path = {name},
                        .message = "is not in " + file + ", where the index has it"});
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  return {{kRootEntry, Value(std::move(weights))}};
}

Document read_weights_folder(const Location& directory) {
  FileSet(directory, kListedSet).finish_moving();
  const std::string name = weights_file_in(directory).value_or(kSingleWeights);
  require_intact_if_listed(directory, {name});
  Document document;
  if (!name.ends_with(".json")) {
    naming_file(name, [&] { document = read_part(directory, name, nullptr); });
    return document;
  }
  Dict<std::string> files;
  naming_file(name, [&] { files = read_weight_map(*directory.open_part(name)); });
  return read_indexed_weights(directory, files);
}

}  // namespace optstate::detail
