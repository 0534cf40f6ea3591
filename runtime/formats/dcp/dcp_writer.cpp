#include "formats/byte_cursor.hpp"
#include "formats/dcp/dcp.hpp"
#include "formats/dcp/dcp_leaves.hpp"
#include "formats/element_reader.hpp"
#include "formats/sharded/sharded_files.hpp"
#include "formats/torch/pickle_opcodes.hpp"
#include "formats/torch/torch_files.hpp"
#include "state/pieces.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

constexpr const char* kDcpModule = "torch.distributed.checkpoint.metadata";

bool is_dcp_part(const std::string& name) {
  return name.ends_with(".distcp") || is_dcp_metadata(name) || kShardedSet.is_part(name) ||
         (name.starts_with(kDcpManifestStart) && name.ends_with(".optstate") &&
          name.find_first_not_of("0123456789", std::strlen(kDcpManifestStart)) == name.rfind('.'));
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

struct PlacedChunk {
  Box box;
  Block zip;
  const Input* file = nullptr;  // Null for the one that is being written.
};

// Its parts, if ranks have written any of them as items.
std::vector<Piece> pieces_with_items(const Value& leaf) {
  const Stored* const stored = leaf.get_if<Stored>();
  if (stored == nullptr || (*stored)->sparse || info_of(leaf)->numel() == 0) return {};
  if (!(*stored)->pieces && (*stored)->payload->dcp_item.size == 0) return {};
  return pieces_at(*stored, Box::whole((*stored)->shape));
}

Value dcp_description(const Value& leaf, std::span<const PlacedChunk> placed) {
  const std::optional<TensorInfo> info = info_of(leaf);
  if (!info) return dcp_object("BytesStorageMetadata", {});
  List chunks;
  for (const auto& [box, zip, file] : placed) {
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
  DcpWriter(const Value& root, ZipImage& data, bool has_items)
      : root_(root), has_items_(has_items) {
    Dict<bool> keys;
    walk_dcp(root_, [&](const Value& value, const Tuple& path, const std::string& key) {
      if (dcp_dict(value) != nullptr) return record_dict(value, path, key);
      if (!keys.insert(key, true)) refuse_same_key(key);
      add_leaf(value, key, data);
    });
  }

  std::string metadata(const std::string& data_name) && {
    const auto by_leaf = [&](auto give) {
      return [this, give](const PairSink& out) {
        auto placed = chunks_.begin();
        walk_dcp(root_, [&](const Value& value, const Tuple& path, const std::string& key) {
          if (dcp_dict(value) == nullptr) give(out, value, path, key, *placed++);
        });
      };
    };
    const auto describe = [](auto& out, auto& leaf, auto&, auto& key, auto& chunks) {
      out(key, dcp_description(leaf, chunks));
    };
    const auto give_path = [](auto& out, auto&, auto& path, auto& key, auto&) { out(key, path); };
    const auto locate = [&](const PairSink& out, const Value& leaf, const Tuple&,
                            const std::string& key, const std::vector<PlacedChunk>& chunks) {
      const bool is_tensor = info_of(leaf).has_value();
      for (std::size_t i = 0; i < chunks.size(); ++i) {
        const auto& [box, zip, file] = chunks[i];
        out(dcp_object("MetadataIndex",
                       Map{{"fqn", key},
                           {"offset", is_tensor ? torch_size(box.offsets) : Value()},
                           {"index", is_tensor ? Value(i) : Value()}}),
            dcp_object("_StorageInfo",
                       Map{{"relative_path", file != nullptr ? file->part_name : data_name},
                           {"offset", zip.offset},
                           {"length", zip.size}},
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

  void record_dict(const Value& dict, const Tuple& path, const std::string& key) {
    const Map& map = *dcp_dict(dict);
    for (const auto& [name, child] : map) {
      if (name.is_name()) continue;
      const std::string text = key_text(name);
      if (map.contains(text)) refuse_same_key(path.empty() ? text : key + "." + text);
      integer_keys_.emplace_back(path).as<Tuple>().emplace_back(text);
    }
    if (dict.is<Map>() && !map.empty() && !map.subclass) return;
    Value emptied = Map();
    emptied.as<Map>().subclass = map.subclass;
    if (!dict.is<Map>()) emptied = dcp_call("collections", "Counter", Map());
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
    std::vector<PlacedChunk>& chunks = chunks_.emplace_back();
    for (const Piece& piece : has_items_ ? pieces_with_items(leaf) : std::vector<Piece>()) {
      const Stored part = piece.open();
      const Payload& payload = *part->payload;
      const bool is_item = payload.dcp_item.size > 0 && is_dense(part->shape, part->strides) &&
                           part->byte_span() == payload.blocks.front().size;
      chunks.push_back(is_item ? PlacedChunk{piece.box, payload.dcp_item, payload.file.get()}
                               : PlacedChunk{piece.box, add_torch_zip(data, part)});
    }
    if (!chunks.empty()) return;
    const std::vector<Box> boxes = dcp_chunks(leaf);
    for (const Box& box : boxes)
      chunks.push_back({box, add_torch_zip(data, boxes.size() == 1 ? leaf : window(leaf, box))});
  }

  const Value& root_;
  bool has_items_;
  std::vector<std::vector<PlacedChunk>> chunks_;  // For each leaf, in the order of the walk.
  List integer_keys_;
  List dicts_;
  Map strides_;
};

}  // namespace

// Unpickling the old metadata would cost more than leaving old files until the commit.
const SetLayout kDcpSet{.index = kDcpMetadata, .is_part = is_dcp_part};

std::string write_dcp_data(const Location& directory, const std::string& name,
                           const Document& document, const WorkOptions& work) {
  const Value root = dcp_root(document);
  ZipImage data;
  std::string metadata = DcpWriter(root, data, /*has_items=*/true).metadata(name);
  data.replace(directory.part(name), work);
  return metadata;
}

void write_dcp(const Location& directory, const Document& document, const WorkOptions& work) {
  const Value root = dcp_root(document);
  if (!root.is<Map>()) fail(Code::unsupported, "DCP holds only a dict");
  ZipImage data;
  DcpWriter writer(root, data, /*has_items=*/false);
  FileSet files(directory, kDcpSet);
  files.begin();
  require_room_for_dcp(directory);
  const std::string name =
      is_dcp(directory) ? "__0_0." + random_suffix() + ".distcp" : "__0_0.distcp";
  const std::string metadata = std::move(writer).metadata(name);
  data.replace(directory.part(name), work);
  files.commit({name}, [&] { (directory / kDcpMetadata).replace(metadata); });
}

}  // namespace optstate::detail
