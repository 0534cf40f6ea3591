#include "formats/dcp/dcp_metadata.hpp"

#include <limits>

#include "formats/byte_cursor.hpp"
#include "formats/dcp/dcp.hpp"
#include "formats/torch/torch_storage.hpp"
#include "optstate/detail/convert.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

const Map& attributes_of(const Value& object) { return object.as<Object>().state.as<Map>(); }

const std::vector<Value>& sequence_of(const Value& value) {
  return value.is<Tuple>() ? *items_of(value) : value.as<List>();
}

std::int64_t size_of(const Value& number) {
  return to_integer(number, 0, std::numeric_limits<std::int64_t>::max());
}

c10::DimVector dimensions_of(const Value& size) {
  const auto* const object = size.get_if<Object>();
  const bool is_torch_size = object != nullptr && object->arguments.size() == 1;
  c10::DimVector numbers;
  for (const Value& number : sequence_of(is_torch_size ? object->arguments[0] : size))
    numbers.push_back(size_of(number));
  return numbers;
}

at::ScalarType dtype_of(const Value& properties) {
  const Value& state = properties.as<Object>().state;
  const std::vector<Value>* const fields = items_of(state);
  const Value& dtype =
      fields != nullptr && !fields->empty() ? fields->front() : state.as<Map>().at("dtype");
  return dtype_named(dtype.as<Object>().name);
}

std::string flat_text(const Value& key) {
  return key.is<std::string>() ? key.as<std::string>() : std::to_string(key.as<std::int64_t>());
}

// DCP itself goes by the flat key alone, so it would not notice a path that has changed.
std::vector<Key> path_of(const std::vector<Value>& steps,
                         const std::optional<std::string>& key = {}) {
  if (steps.size() > kLongestDcpPath)
    fail(Code::limit, "values nest more than ", kMaxDepth, " deep");
  std::vector<Key> path;
  path.reserve(steps.size());
  std::string spelled;
  for (const Value& step : steps) {
    spelled += (path.empty() ? "" : ".") + flat_text(step);
    path.push_back(step.is<std::string>() ? Key(step.as<std::string>()) : Key(size_of(step)));
  }
  if (key && spelled != *key)
    fail(Code::bad_format, "the key ", *key, " has the path of ", spelled);
  return path;
}

// The metadata's pickle, once its checksum has passed, if it has one.
std::string_view unsealed(std::string_view bytes) {
  const std::size_t seal_size = sizeof(std::uint32_t) + kDcpSeal.size();
  if (bytes.size() < seal_size || !bytes.ends_with(kDcpSeal)) return bytes;
  const std::string_view pickle = bytes.substr(0, bytes.size() - seal_size);
  if (ByteCursor(bytes.substr(pickle.size()), "the checksum").read<std::uint32_t>() !=
      crc32_of(pickle))
    fail(Code::damaged, "the file is damaged: its checksum differs");
  return pickle;
}

Value built(const PickleNode& node) { return value_of_pickle(node, no_storages); }

// The items of an attribute's list, or its dict's keys and values in turn.
std::optional<std::span<PickleNode* const>> members_of(const PickleNode& object,
                                                       std::string_view name) {
  using Kind = PickleNode::Kind;
  const bool is_object = object.kind == Kind::instance || object.kind == Kind::call;
  const PickleNode* const state = is_object ? object.items[PickleNode::state] : nullptr;
  if (state == nullptr || state->kind != Kind::dict)
    fail(Code::bad_format, "there is no DCP metadata");
  for (std::size_t i = 0; i < state->items.size(); i += 2) {
    if (state->items[i]->text != name) continue;
    const PickleNode* found = state->items[i + 1];
    // A subclass of dict keeps its items apart.
    if (found->kind == Kind::call && found->items[PickleNode::entries] != nullptr)
      found = found->items[PickleNode::entries];
    if (found->kind == Kind::dict || found->kind == Kind::list) return found->items;
  }
  return std::nullopt;
}

void describe(DcpLeaf& leaf, const Object& description) {
  if (description.name != "TensorStorageMetadata") return;
  const Map& fields = description.state.as<Map>();
  const c10::DimVector shape = dimensions_of(fields.at("size"));
  const at::ScalarType dtype = dtype_of(fields.at("properties"));
  if (leaf.dtype && (leaf.dtype != dtype || at::IntArrayRef(leaf.shape) != shape))
    fail(Code::bad_format, "two ranks describe one tensor differently");
  leaf.dtype = dtype;
  leaf.shape = Dims(shape);
  checked_byte_span(dtype, shape, row_major_strides(shape));
  for (const Value& chunk : sequence_of(fields.at("chunks"))) {
    const Box box{dimensions_of(attributes_of(chunk).at("offsets")),
                  dimensions_of(attributes_of(chunk).at("sizes"))};
    if (std::ranges::count(box.sizes, 0) > 0) continue;
    if (!lies_in(box, shape)) fail(Code::bad_format, "a chunk lies outside its tensor");
    leaf.chunks.insert(box_text(box), box);
  }
}

void locate(Dict<DcpLeaf>& leaves, const Map& index, const Map& place) {
  DcpLeaf* const leaf = leaves.find(index.at("fqn").as<std::string>());
  if (leaf == nullptr) return;
  const Value* const offsets = index.find("offset");
  const Value* const transforms = place.find("transform_descriptors");
  const bool has_offsets = offsets != nullptr && !offsets->is<None>();
  DcpItem item{place.at("relative_path").as<std::string>(),
               {static_cast<std::uint64_t>(size_of(place.at("offset"))),
                static_cast<std::uint64_t>(size_of(place.at("length")))}};
  if (transforms != nullptr && items_of(*transforms)) {
    for (const Value& each : *items_of(*transforms))
      item.transforms.push_back(each.as<std::string>());
  }
  require_inside_directory(item.file);
  leaf->items.insert(shape_text(has_offsets ? dimensions_of(*offsets) : c10::DimVector()),
                     std::move(item));
}

}  // namespace

std::string step_text(const Key& step) {
  return step.is_name() ? std::to_string(step.name().size()) + ":" + step.name()
                        : to_string(step) + ";";
}

// Values are built for one key at a time, since all of them would take kilobytes for each.
void DcpMetadata::add(const Input& file) {
  if (file.size() > kMaxManifestBytes) fail(Code::limit, "it is larger than 1 GiB");
  const std::string content = file.read_text(0, file.size());
  std::string_view rest = unsealed(content);
  const Pickle pickle(rest);
  if (!rest.empty()) fail(Code::damaged, "the file is damaged: it goes on after its pickle");
  bytes += file.size();
  const auto members = [&](const char* name) {
    return members_of(pickle.root(), name).value_or(std::span<PickleNode* const>());
  };
  const auto for_each_pair = [&](const char* name, const auto& take) {
    const auto items = members(name);
    for (std::size_t i = 0; i + 1 < items.size(); i += 2)
      take(built(*items[i]), built(*items[i + 1]));
  };
  for (const char* name : {"state_dict_metadata", "storage_data"}) {
    if (!members_of(pickle.root(), name)) fail(Code::bad_format, "the dict ", name, " is missing");
  }
  leaves.reserve(members("state_dict_metadata").size() / 2);
  for_each_pair("state_dict_metadata", [&](const Value& key, const Value& description) {
    describe(leaves[flat_text(key)], description.as<Object>());
  });
  for_each_pair("planner_data", [&](const Value& key, const Value& path) {
    if (DcpLeaf* leaf = leaves.find(flat_text(key)))
      leaf->path = path_of(sequence_of(path), flat_text(key));
  });
  for_each_pair("storage_data", [&](const Value& index, const Value& place) {
    locate(leaves, attributes_of(index), attributes_of(place));
  });
  for_each_pair(kDcpStrides, [&](const Value& key, const Value& numbers) {
    strides.insert(flat_text(key), dimensions_of(numbers));
  });
  for (const PickleNode* node : members(kDcpIntegerKeys)) {
    std::string text;
    for (const Key& step : path_of(sequence_of(built(*node)))) text += step_text(step);
    integer_keys.insert(std::move(text), true);
  }
  for (const PickleNode* node : members(kDcpDicts)) {
    const Value record = built(*node);
    if (sequence_of(record).size() != 2) fail(Code::bad_format, "its list of dicts is malformed");
    std::string_view emptied = sequence_of(record)[1].as<Bytes>().data;
    dicts.emplace_back(path_of(sequence_of(sequence_of(record)[0])), built(Pickle(emptied).root()));
  }
  knows_dicts = members_of(pickle.root(), kDcpDicts).has_value();
}

}  // namespace optstate::detail
