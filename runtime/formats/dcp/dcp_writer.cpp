#include "formats/byte_cursor.hpp"
#include "formats/dcp/dcp.hpp"
#include "formats/dcp/dcp_leaves.hpp"
#include "formats/element_reader.hpp"
#include "formats/torch/pickle_opcodes.hpp"
#include "formats/torch/torch_files.hpp"
#include "state/pieces.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

constexpr const char* kDcpModule = "torch.distributed.checkpoint.metadata";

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

Value dcp_description(const Value& leaf) {
  const std::optional<TensorInfo> info = info_of(leaf);
  if (!info) return dcp_object("BytesStorageMetadata", {});
  List chunks;
  for (const Box& box : dcp_chunks(leaf)) {
    chunks.push_back(dcp_object("ChunkStorageMetadata", Map{{"offsets", torch_size(box.offsets)},
                                                            {"sizes", torch_size(box.sizes)}}));
  }
  return dcp_object("TensorStorageMetadata", Map{{"properties", tensor_properties(info->dtype)},
                                                 {"size", torch_size(info->shape)},
                                                 {"chunks", std::move(chunks)}});
}

// A leaf's description is far larger than the leaf, so each is made only while it is pickled.
class DcpWriter {
 public:
  DcpWriter(const Value& root, ZipImage& data) : root_(root) {
    Dict<bool> keys;
    walk_dcp(root_, [&](const Value& value, const Tuple& path, const std::string& key) {
      if (value.is<Map>()) return record_dict(value.as<Map>(), path, key);
      if (!keys.insert(key, true)) refuse_same_key(key);
      add_leaf(value, key, data);
    });
  }

  std::string metadata(const std::string& data_name) && {
    const auto by_leaf = [&](auto give) {
      return [this, give](const PairSink& out) {
        walk_dcp(root_, [&](const Value& value, const Tuple& path, const std::string& key) {
          if (!value.is<Map>()) give(out, value, path, key);
        });
      };
    };
    auto place = places_.begin();
    const auto describe = [](auto& out, auto& leaf, auto&, auto& key) {
      out(key, dcp_description(leaf));
    };
    const auto give_path = [](auto& out, auto&, auto& path, auto& key) { out(key, path); };
    const auto locate = [&](const PairSink& out, const Value& leaf, const Tuple&,
                            const std::string& key) {
      const std::vector<Box> boxes = dcp_chunks(leaf);
      for (std::size_t i = 0; i < boxes.size(); ++i, ++place) {
        const bool is_tensor = info_of(leaf).has_value();
        out(dcp_object("MetadataIndex",
                       Map{{"fqn", key},
                           {"offset", is_tensor ? torch_size(boxes[i].offsets) : Value()},
                           {"index", is_tensor ? Value(i) : Value()}}),
            dcp_object("_StorageInfo",
                       Map{{"relative_path", data_name},
                           {"offset", place->offset},
                           {"length", place->size}},
                       "torch.distributed.checkpoint.filesystem"));
      }
    };
    Map rest{{"storage_meta", {}}, {"version", "1.0.0"}};
    rest.insert(kDcpIntegerKeys, std::move(integer_keys_));
    rest.insert(kDcpDicts, std::move(dicts_));
    rest.insert(kDcpStrides, std::move(strides_));
    std::string bytes =
        pickle_of({.module = kDcpModule, .name = "Metadata", .state = std::move(rest)},
                  {{"state_dict_metadata", by_leaf(describe)},
                   {"planner_data", by_leaf(give_path)},
                   {"storage_data", by_leaf(locate)}});
    append_number<std::uint32_t>(bytes, crc32_of(bytes));
    bytes += kDcpSeal;
    if (bytes.size() > kMaxManifestBytes)
      fail(Code::limit, "its metadata would be larger than 1 GiB");
    return bytes;
  }

 private:
  [[noreturn]] static void refuse_same_key(const std::string& key) {
    raise({.code = Code::ambiguous, .path = {key}, .message = "is the flat key of two values"});
  }

  void record_dict(const Map& map, const Tuple& path, const std::string& key) {
    for (const auto& [name, child] : map) {
      if (name.is_name()) continue;
      const std::string text = key_text(name);
      if (map.contains(text)) refuse_same_key(path.empty() ? text : key + "." + text);
      integer_keys_.emplace_back(path).as<Tuple>().emplace_back(text);
    }
    if (!map.empty() && !map.subclass) return;
    Map emptied;
    emptied.subclass = map.subclass;
    if (holds_tensor(emptied)) {
      raise({.code = Code::unsupported,
             .path = {key},
             .message = "is a dict with a tensor in an attribute, which DCP cannot hold"});
    }
    dicts_.emplace_back(Tuple{Value(path), Value(Bytes{pickle_of(emptied)})});
  }

  void add_leaf(const Value& leaf, const std::string& key, ZipImage& data) {
    if (const std::optional<TensorInfo> info = info_of(leaf)) {
      if (info->sparse)
        raise({.code = Code::unsupported, .path = {key}, .message = "is sparse, which DCP is not"});
      if (const std::vector<std::int64_t> strides = strides_to_record(leaf); !strides.empty())
        strides_.insert(key, Tuple(strides.begin(), strides.end()));
    }
    const std::vector<Box> boxes = dcp_chunks(leaf);
    for (const Box& box : boxes)
      places_.push_back(add_torch_zip(data, boxes.size() == 1 ? leaf : window(leaf, box)));
  }

  const Value& root_;
  std::vector<Block> places_;  // In the order of the walk.
  List integer_keys_;
  List dicts_;
  Map strides_;
};

}  // namespace

// Unpickling the old metadata would cost more than leaving old files until the commit.
const SetLayout kDcpSet{.index = kDcpMetadata, .is_part = is_dcp_part};

void write_dcp(const Location& directory, const Document& document, const WorkOptions& work) {
  const Value root = dcp_root(document);
  if (!root.is<Map>()) fail(Code::unsupported, "DCP holds only a dict");
  ZipImage data;
  DcpWriter writer(root, data);
  FileSet files(directory, kDcpSet);
  files.begin();
  const std::string name =
      is_dcp(directory) ? "__0_0." + random_suffix() + ".distcp" : "__0_0.distcp";
  const std::string metadata = std::move(writer).metadata(name);
  data.replace(directory.part(name), work);
  files.commit({name}, [&] { (directory / kDcpMetadata).replace(metadata); });
}

}  // namespace optstate::detail
