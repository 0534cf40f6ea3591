#include <algorithm>

#include "formats/dcp/dcp.hpp"
#include "formats/layouts/python_layout.hpp"
#include "formats/torch/pickle_opcodes.hpp"
#include "formats/torch/torch_files.hpp"
#include "state/pieces.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

constexpr const char* kDcpModule = "torch.distributed.checkpoint.metadata";
// DCP reads a whole chunk to use any part of it.
constexpr std::int64_t kDcpChunkBytes = std::int64_t{64} << 20U;

bool is_dcp_part(const std::string& name) {
  return name.ends_with(".distcp") || is_dcp_metadata(name);
}

Value dcp_object(const char* name, Value state, const char* module = kDcpModule) {
  return Object{.module = module, .name = name, .state = std::move(state)};
}

Value dcp_call(const char* module, const char* name, const Value& argument) {
  return Object{module, name, Object::Form::call, Tuple(1, argument)};
}

Value torch_size(at::IntArrayRef numbers) {
  return dcp_call("torch", "Size", Tuple(numbers.begin(), numbers.end()));
}

Value tensor_properties(at::ScalarType dtype) {
  return dcp_object("TensorProperties",
                    Tuple{Object{"torch", dtype_name(dtype), Object::Form::reference},
                          dcp_call("torch.serialization", "_get_layout", "torch.strided"), false,
                          dcp_call(kDcpModule, "_MEM_FORMAT_ENCODING", 0), false});
}

// As get_optimizer_state_dict() has it: names stand where state_dict() has ids.
Value by_names(const StateTable& state) {
  Value envelope = to_python(state);
  if (!state.has_names || state.groups.empty()) return envelope;
  Dict<std::string, Key> names;
  for (Value& group : envelope.as<Map>().at("param_groups").as<List>()) {
    Map& options = group.as<Map>();
    const List& ids = options.at("params").as<List>();
    const Value listed = options.at("param_names");
    for (std::size_t i = 0; i < ids.size(); ++i)
      names.insert(ids[i].as<std::int64_t>(), listed.as<List>()[i].as<std::string>());
    options["params"] = listed;
  }
  Map states;
  for (auto& [id, fields] : envelope.as<Map>().at("state").as<Map>())
    states.insert(names.contains(id) ? Key(names.at(id)) : id, std::move(fields));
  envelope.as<Map>()["state"] = std::move(states);
  return envelope;
}

// DCP enters every dict, no tuple, and a list that holds a dict or a tensor.
bool is_split_list(const Value& value) {
  return value.is<List>() && std::ranges::any_of(value.as<List>(), [](const Value& item) {
           return item.is<Map>() || info_of(item) || is_split_list(item);
         });
}

class DcpWriter {
 public:
  explicit DcpWriter(ZipImage& data) : data_(data) {}

  void walk(const Value& value, const Tuple& path, const std::string& key) {
    const auto descend = [&](const Value& child, const Value& step, const std::string& text) {
      Tuple longer = path;
      longer.push_back(step);
      walk(child, longer, path.empty() ? text : key + "." + text);
    };
    if (const auto* map = value.get_if<Map>()) {
      if (map->empty() || map->subclass) record_dict(*map, path, key);
      for (const auto& [name, child] : *map) {
        if (!name.is_name())
          integer_keys_.emplace_back(path).as<Tuple>().emplace_back(key_text(name));
        descend(child, key_text(name), key_text(name));
      }
    } else if (is_split_list(value)) {
      const List& items = value.as<List>();
      for (std::size_t i = 0; i < items.size(); ++i) descend(items[i], i, std::to_string(i));
    } else if (!paths_.insert(key, path)) {
      raise({.code = Code::ambiguous, .path = {key}, .message = "is the flat key of two values"});
    } else if (info_of(value)) {
      tensor(key, value);
    } else {
      leaves_.insert(key, dcp_object("BytesStorageMetadata", {}));
      append(key, value, {}, {});
    }
  }

  Value metadata(const std::string& data_name) {
    List items;
    for (auto& [index, place] : places_) {
      items.push_back(std::move(index));
      items.push_back(dcp_object(
          "_StorageInfo",
          Map{{"relative_path", data_name}, {"offset", place.offset}, {"length", place.size}},
          "torch.distributed.checkpoint.filesystem"));
    }
    const Object places{kMarkerModule, "dict", Object::Form::call, {}, {}, {}, std::move(items)};
    return dcp_object("Metadata", Map{{"state_dict_metadata", std::move(leaves_)},
                                      {"planner_data", std::move(paths_)},
                                      {"storage_data", places},
                                      {"storage_meta", {}},
                                      {kDcpIntegerKeys, std::move(integer_keys_)},
                                      {kDcpDicts, std::move(dicts_)},
                                      {"version", "1.0.0"}});
  }

 private:
  void record_dict(const Map& map, const Tuple& path, const std::string& key) {
    Map emptied;
    emptied.subclass = map.subclass;
    if (holds_tensor(emptied)) {
      raise({.code = Code::unsupported,
             .path = {key},
             .message = "is a dict with a tensor in an attribute, which DCP cannot hold"});
    }
    dicts_.emplace_back(Tuple{Value(path), Value(Bytes{pickle_of(emptied)})});
  }

  void tensor(const std::string& key, const Value& value) {
    const TensorInfo info = *info_of(value);
    if (info.sparse)
      raise({.code = Code::unsupported, .path = {key}, .message = "is sparse, which DCP is not"});
    const std::int64_t rows = info.shape.empty() ? 1 : info.shape[0];
    const auto bytes = static_cast<std::int64_t>(info.bytes());
    const std::int64_t step = std::max<std::int64_t>(rows / (1 + (bytes / kDcpChunkBytes)), 1);
    List chunks;
    for (std::int64_t row = 0; row < rows || chunks.empty(); row += step) {
      Box box = Box::whole(info.shape);
      if (!info.shape.empty()) {
        box.offsets[0] = row;
        box.sizes[0] = std::min(step, rows - row);
      }
      append(key, window(value, box), torch_size(box.offsets), chunks.size());
      chunks.push_back(dcp_object("ChunkStorageMetadata", Map{{"offsets", torch_size(box.offsets)},
                                                              {"sizes", torch_size(box.sizes)}}));
    }
    leaves_.insert(
        key, dcp_object("TensorStorageMetadata", Map{{"properties", tensor_properties(info.dtype)},
                                                     {"size", torch_size(info.shape)},
                                                     {"chunks", std::move(chunks)}}));
  }

  void append(const std::string& key, const Value& item, const Value& offsets, const Value& index) {
    places_.emplace_back(
        dcp_object("MetadataIndex", Map{{"fqn", key}, {"offset", offsets}, {"index", index}}),
        add_torch_zip(data_, item));
  }

  ZipImage& data_;
  Map leaves_;
  Map paths_;
  std::vector<std::pair<Value, Block>> places_;
  List integer_keys_;
  List dicts_;
};

Value dcp_root(const Document& document) {
  Document plain;
  for (const auto& [name, entry] : document) {
    const auto* const state = std::get_if<StateTable>(&entry);
    plain.insert(name, state != nullptr ? Entry(by_names(*state)) : entry);
  }
  return root_of(plain);
}

}  // namespace

// Unpickling the old metadata would cost more than leaving old files until the commit.
const SetLayout kDcpSet{.index = kDcpMetadata, .is_part = is_dcp_part};

void write_dcp(const Location& directory, const Document& document, const WorkOptions& work) {
  const Value root = dcp_root(document);
  if (!root.is<Map>()) fail(Code::unsupported, "DCP holds only a dict");
  ZipImage data;
  DcpWriter writer(data);
  writer.walk(root, {}, "");
  FileSet files(directory, kDcpSet);
  files.begin();
  const std::string name =
      is_dcp(directory) ? "__0_0." + random_suffix() + ".distcp" : "__0_0.distcp";
  const std::string metadata = pickle_of(writer.metadata(name));
  data.replace(directory.part(name), work);
  files.commit({name}, [&] { (directory / kDcpMetadata).replace(metadata); });
}

}  // namespace optstate::detail
