#include <ranges>

#include "formats/dcp/dcp.hpp"
#include "formats/dcp/dcp_metadata.hpp"
#include "formats/element_reader.hpp"
#include "formats/sharded/sharded_files.hpp"
#include "state/failure.hpp"
#include "state/pieces.hpp"

namespace optstate::detail {
namespace {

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
  DcpReader(const Location& directory, DcpMetadata metadata)
      : storage_(std::make_shared<DcpStorage>(directory)), about_(std::move(metadata)) {}

  Value root() && {
    Value root = Map();
    for (auto& [key, kept] : about_.leaves) {
      try {
        const DcpLeaf leaf = std::move(kept);
        Value& slot = slot_at(root, leaf.path.empty() ? std::vector<Key>{key} : leaf.path);
        if (!slot.is<None>()) fail(Code::bad_format, "has the path of another key");
        slot = leaf.dtype ? Value(tensor(key, leaf)) : storage_->read(item_of(leaf, {}));
      } catch (const Error& error) {
        Problem problem = error.problems().front();
        problem.path = {key};
        raise(problem);
      }
    }
    for (const auto& [path, emptied] : about_.dicts) {
      Value& slot = slot_at(root, path);
      if (slot.is<None>()) slot = Map();
      if (!emptied.is<Object>()) slot.as<Map>().subclass = emptied.as<Map>().subclass;
    }
    // Inner ones first, since no path leads into a Counter.
    for (const auto& [path, emptied] : about_.dicts | std::views::reverse) {
      if (!emptied.is<Object>()) continue;
      Value& slot = slot_at(root, path);
      Object counter = emptied.as<Object>();
      counter.arguments = Tuple(1, std::move(slot.as<Map>()));
      slot = std::move(counter);
    }
    if (!about_.knows_dicts) restore_empty_states(root);
    return root;
  }

 private:
  static const DcpItem& item_of(const DcpLeaf& leaf, at::IntArrayRef offsets) {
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
      const Value value = storage->read(item, box.numel() * c10::elementSize(dtype));
      const auto* const stored = value.get_if<Stored>();
      if (!stored || (*stored)->sparse || (*stored)->dtype != dtype ||
          at::IntArrayRef(box.sizes) != (*stored)->shape) {
        raise(detail::mismatch(Code::damaged, {}, item.file + " has a chunk that is",
                               to_string(value), dtype_name(dtype) + shape_text(box.sizes)));
      }
      return opened->tensor = *stored;
    };
  }

  Stored tensor(const std::string& key, const DcpLeaf& leaf) const {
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
    return about_.strides.contains(key) ? with_recorded_strides(whole, about_.strides.at(key))
                                        : whole;
  }

  // An integer indexes a list. Items arrive in any order, and a gap is a dict that DCP dropped.
  Value& slot_at(Value& root, const std::vector<Key>& path) const {
    Value* slot = &root;
    std::string so_far;
    for (const Key& step : path) {
      so_far += step_text(step);
      if (step.is_name()) {
        if (slot->is<None>()) *slot = Map();
        slot = &slot->as<Map>()[about_.integer_keys.contains(so_far)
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
        items.resize(index + 1, Map());
      }
      slot = &items[index];
      if (const Map* gap = slot->get_if<Map>(); gap && gap->empty() && !gap->subclass)
        *slot = Value();
    }
    return *slot;
  }

  std::shared_ptr<DcpStorage> storage_;
  DcpMetadata about_;
  // Each step of a path takes at least two bytes of the metadata.
  mutable std::size_t list_budget_ = 1'000'000 + (about_.bytes / 2);
};

}  // namespace

bool is_dcp_metadata(const std::string& name) {
  // Without collectives, each rank writes its own.
  return name == kDcpMetadata || (name.starts_with("__") && name.ends_with(kDcpMetadata));
}

bool is_dcp(const Location& directory) {
  return std::ranges::any_of(directory.list(), is_dcp_metadata);
}

void require_room_for_dcp(const Location& directory) {
  if (is_sharded(directory))
    fail(Code::io, "it holds a sharded checkpoint; remove that first, or save to another path");
}

void require_room_for_sharded(const Location& directory) {
  if (is_dcp(directory))
    fail(Code::io,
         "it holds a DCP checkpoint, which dcp.load would go on reading; save with the format dcp "
         "to replace that, or to another path");
}

// Every rank asks, so the directory is not listed.
void require_no_dcp_beside(const Location& directory) {
  for (const char* name : {kDcpMetadata, "__0.metadata"}) {
    if ((directory / name).is_taken())
      fail(Code::ambiguous,
           "it holds both a sharded checkpoint and a DCP one, and either may be "
           "the newer; move away ",
           kShardManifest, " to load DCP's, or ", name, " to load the other");
  }
}

Value read_dcp(const Location& directory) {
  std::vector<std::string> names = directory.list();
  if (std::ranges::count(names, kDcpMetadata) > 0) names = {kDcpMetadata};
  DcpMetadata metadata;
  for (const std::string& name : names) {
    if (is_dcp_metadata(name)) naming_file(name, [&] { metadata.add(*directory.open_part(name)); });
  }
  return DcpReader(directory, std::move(metadata)).root();
}

}  // namespace optstate::detail
