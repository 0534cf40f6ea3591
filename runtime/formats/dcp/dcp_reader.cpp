#include <limits>

#include "formats/byte_cursor.hpp"
#include "formats/dcp/dcp.hpp"
#include "formats/dcp/dcp_storage.hpp"
#include "formats/element_reader.hpp"
#include "formats/torch/torch_storage.hpp"
#include "optstate/detail/convert.hpp"
#include "state/failure.hpp"
#include "state/limits.hpp"
#include "state/pieces.hpp"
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

std::string step_text(const Key& step) {
  return step.is_name() ? std::to_string(step.name().size()) + ":" + step.name()
                        : to_string(step) + ";";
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

// The items of an attribute's list, or its dict's keys and values in turn. Nothing if it is
// neither.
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

// DCP drops empty dicts, and so the `state` of an optimizer that has none.
void restore_empty_states(Value& value) {
  Map* const map = value.get_if<Map>();
  if (map == nullptr) return;
  for (auto& entry : *map) restore_empty_states(entry.second);
  const Value* const groups = map->find("param_groups");
  if (groups != nullptr && groups->is<List>()) map->insert("state", Map());
}

class DcpReader {
 public:
  explicit DcpReader(const Location& directory)
      : storage_(std::make_shared<DcpStorage>(directory)) {}

  // Values are built for one key at a time, since all of them would take kilobytes for each.
  void add_metadata(const Input& file) {
    if (file.size() > kMaxManifestBytes) fail(Code::limit, "it is larger than 1 GiB");
    const std::string bytes = file.read_text(0, file.size());
    std::string_view rest = unsealed(bytes);
    const Pickle pickle(rest);
    if (!rest.empty()) fail(Code::damaged, "the file is damaged: it goes on after its pickle");
    list_budget_ += bytes.size() / 2;  // A step of a path takes that many.
    const auto members = [&](const char* name) {
      return members_of(pickle.root(), name).value_or(std::span<PickleNode* const>());
    };
    const auto for_each_pair = [&](const char* name, const auto& take) {
      const auto items = members(name);
      for (std::size_t i = 0; i + 1 < items.size(); i += 2)
        take(built(*items[i]), built(*items[i + 1]));
    };
    for (const char* name : {"state_dict_metadata", "storage_data"}) {
      if (!members_of(pickle.root(), name))
        fail(Code::bad_format, "the dict ", name, " is missing");
    }
    leaves_.reserve(members("state_dict_metadata").size() / 2);
    for_each_pair("state_dict_metadata", [&](const Value& key, const Value& description) {
      describe(leaves_[flat_text(key)], description.as<Object>());
    });
    for_each_pair("planner_data", [&](const Value& key, const Value& path) {
      if (Leaf* leaf = leaves_.find(flat_text(key)))
        leaf->path = path_of(sequence_of(path), flat_text(key));
    });
    for_each_pair("storage_data", [&](const Value& index, const Value& place) {
      locate(attributes_of(index), attributes_of(place));
    });
    for_each_pair(kDcpStrides, [&](const Value& key, const Value& strides) {
      strides_.insert(flat_text(key), dimensions_of(strides));
    });
    for (const PickleNode* node : members(kDcpIntegerKeys)) {
      std::string text;
      for (const Key& step : path_of(sequence_of(built(*node)))) text += step_text(step);
      integer_keys_.insert(std::move(text), true);
    }
    for (const PickleNode* node : members(kDcpDicts)) dicts_.push_back(built(*node));
    knows_dicts_ = members_of(pickle.root(), kDcpDicts).has_value();
  }

  Value root() && {
    Value root = Map();
    for (auto& [key, kept] : leaves_) {
      try {
        const Leaf leaf = std::move(kept);
        Value& slot = slot_at(root, leaf.path.empty() ? std::vector<Key>{key} : leaf.path);
        if (!slot.is<None>()) fail(Code::bad_format, "has the path of another key");
        slot = leaf.dtype ? Value(tensor(key, leaf)) : storage_->read(item_of(leaf, {}));
      } catch (const Error& error) {
        Problem problem = error.problems().front();
        problem.path = {key};
        raise(problem);
      }
    }
    for (const Value& dict : dicts_) restore_dict(root, sequence_of(dict));
    if (!knows_dicts_) restore_empty_states(root);
    return root;
  }

 private:
  struct Leaf {
    std::optional<at::ScalarType> dtype;  // Nothing for anything but a tensor.
    Dims shape;
    Dict<Box> chunks;
    Dict<DcpItem> items;  // By the text of their offsets.
    std::vector<Key> path;
  };

  static void describe(Leaf& leaf, const Object& description) {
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

  void locate(const Map& index, const Map& place) {
    Leaf* const leaf = leaves_.find(index.at("fqn").as<std::string>());
    if (leaf == nullptr) return;
    const Value* const offsets = index.find("offset");
    const Value* const transforms = place.find("transform_descriptors");
    const bool has_offsets = offsets != nullptr && !offsets->is<None>();
    DcpItem item{place.at("relative_path").as<std::string>(),
                 {static_cast<std::uint64_t>(size_of(place.at("offset"))),
                  static_cast<std::uint64_t>(size_of(place.at("length")))},
                 transforms != nullptr && items_of(*transforms) && !items_of(*transforms)->empty()};
    require_inside_directory(item.file);
    leaf->items.insert(shape_text(has_offsets ? dimensions_of(*offsets) : c10::DimVector()),
                       std::move(item));
  }

  static const DcpItem& item_of(const Leaf& leaf, at::IntArrayRef offsets) {
    const DcpItem* const item = leaf.items.find(shape_text(offsets));
    if (item == nullptr) fail(Code::bad_format, "has no place in any file");
    return *item;
  }

  std::function<Stored()> opener(const DcpItem& item, at::ScalarType dtype, const Box& box) const {
    struct Opened {
      std::mutex mutex;
      Stored tensor;
    };
    return [storage = storage_, item, dtype, box, opened = std::make_shared<Opened>()] {
      const std::scoped_lock lock(opened->mutex);
      if (opened->tensor) return opened->tensor;
      const Value value = storage->read(item);
      const auto* const stored = value.get_if<Stored>();
      if (!stored || (*stored)->sparse || (*stored)->dtype != dtype ||
          at::IntArrayRef(box.sizes) != (*stored)->shape) {
        raise(detail::mismatch(Code::damaged, {}, item.file + " has a chunk that is",
                               to_string(value), dtype_name(dtype) + shape_text(box.sizes)));
      }
      return opened->tensor = *stored;
    };
  }

  Stored tensor(const std::string& key, const Leaf& leaf) const {
    std::vector<Box> boxes;
    std::vector<Piece> pieces;
    for (const auto& [text, box] : leaf.chunks) {
      boxes.push_back(box);
      pieces.push_back({box, opener(item_of(leaf, box.offsets), *leaf.dtype, box)});
    }
    if (const auto fault = tiling_fault(leaf.shape, boxes))
      fail(Code::bad_format, "has chunks with ", *fault);
    // Validation needs the value of a step count.
    if (c10::multiply_integers(leaf.shape) == 1) return pieces.front().open();
    const Stored whole = assemble(*leaf.dtype, leaf.shape, std::move(pieces));
    return strides_.contains(key) ? with_recorded_strides(whole, strides_.at(key)) : whole;
  }

  void restore_dict(Value& root, const std::vector<Value>& record) const {
    if (record.size() != 2) fail(Code::bad_format, "its list of dicts is malformed");
    std::string_view pickled = record[1].as<Bytes>().data;
    const Value emptied = built(Pickle(pickled).root());
    Value& slot = slot_at(root, path_of(sequence_of(record[0])));
    if (slot.is<None>()) slot = Map();
    slot.as<Map>().subclass = emptied.as<Map>().subclass;
  }

  // An integer indexes a list. Items arrive in any order, and DCP drops the empty ones.
  Value& slot_at(Value& root, const std::vector<Key>& path) const {
    Value* slot = &root;
    std::string so_far;
    for (const Key& step : path) {
      so_far += step_text(step);
      if (step.is_name()) {
        if (slot->is<None>()) *slot = Map();
        slot = &slot->as<Map>()[integer_keys_.contains(so_far)
                                    ? Key(std::strtoll(step.name().c_str(), nullptr, 10))
                                    : step];
        continue;
      }
      if (slot->is<None>()) *slot = List();
      List& items = slot->as<List>();
      const auto index = static_cast<std::size_t>(step.index());
      if (index >= items.size()) {
        if (index - items.size() >= list_budget_) fail(Code::limit, "has an impossible list index");
        list_budget_ -= index + 1 - items.size();
        items.resize(index + 1);
      }
      slot = &items[index];
    }
    return *slot;
  }

  std::shared_ptr<DcpStorage> storage_;
  Dict<Leaf> leaves_;
  Dict<bool> integer_keys_;
  Dict<c10::DimVector> strides_;
  List dicts_;
  bool knows_dicts_ = false;
  mutable std::size_t list_budget_ = 1'000'000;
};

}  // namespace

bool is_dcp_metadata(const std::string& name) {
  // Without collectives, each rank writes its own.
  return name == kDcpMetadata || (name.starts_with("__") && name.ends_with(kDcpMetadata));
}

bool is_dcp(const Location& directory) {
  return std::ranges::any_of(directory.list(), is_dcp_metadata);
}

Value read_dcp(const Location& directory) {
  std::vector<std::string> names = directory.list();
  if (std::ranges::count(names, kDcpMetadata) > 0) names = {kDcpMetadata};
  DcpReader reader(directory);
  for (const std::string& name : names) {
    if (is_dcp_metadata(name))
      naming_file(name, [&] { reader.add_metadata(*directory.open_part(name)); });
  }
  return std::move(reader).root();
}

}  // namespace optstate::detail
