#include "sharding/reshard.hpp"

#include <algorithm>
#include <numeric>

#include "sharding/followed_dims.hpp"
#include "state/pieces.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

using Values = std::vector<const Value*>;       // One for each shard.
using Fields = std::vector<const FieldRules*>;  // Those that the value may be.

Fields fields_at(const TableRules& table, const Key& key) {
  Fields found;
  for (const FieldRules& field : table.fields) {
    if (field.is_stored_at(key)) found.push_back(&field);
  }
  return found;
}

Fields fields_inside(const Fields& outer, const Key& key) {
  Fields found;
  for (const FieldRules* field : outer) {
    const auto is_step = [&](const expression::WireStep& step) {
      return KeyView(key) == step.subkey;
    };
    if (std::ranges::any_of(field->wire.path, is_step) ||
        field->spec.container != Container::none) {
      found.push_back(field);
    } else if (field->spec.type == FieldType::table) {
      const Fields inner = fields_at(field->table, key);
      found.insert(found.end(), inner.begin(), inner.end());
    }
  }
  return found;
}

class Resharder {
 public:
  Resharder(std::span<const ShardState> shards, const Box& target, const Schema* schema)
      : shards_(shards), target_(target), schema_(schema) {}

  Map state() const {
    std::vector<Value> states;
    Values all;
    states.reserve(shards_.size());
    for (const ShardState& shard : shards_) all.push_back(&states.emplace_back(shard.state.state));
    return map(all, {}, [&](const Key& key) {
      return schema_ == nullptr ? Fields() : fields_at(rules_of(*schema_).state, key);
    });
  }

 private:
  [[noreturn]] void refuse(const Trail& trail, const std::string& why) const {
    raise({.code = Code::unsupported,
           .path = trail.path(),
           .message = why + ", so it loads only with the shards that saved it"});
  }

  [[noreturn]] void disagree(const Trail& trail, std::size_t shard) const {
    refuse(trail,
           "differs between " + box_text(shards_[0].box) + " and " + box_text(shards_[shard].box));
  }

  Map map(const Values& values, const Trail& trail,
          const std::function<Fields(const Key&)>& fields) const {
    Map out = values[0]->as<Map>();
    for (auto& [key, item] : out) {
      Values items;
      for (const Value* each : values) {
        const Map* const entries = each->get_if<Map>();
        if (entries == nullptr || entries->size() != out.size() || !entries->contains(key))
          disagree(trail, items.size());
        items.push_back(entries->find(key));
      }
      item = value(items, fields(key), trail / key);
    }
    for (std::size_t i = 1; i < values.size() && out.empty(); ++i) {
      if (*values[i] != *values[0]) disagree(trail, i);
    }
    return out;
  }

  Value value(const Values& values, const Fields& fields, const Trail& trail) const {
    const Value& first = *values[0];
    const std::optional<TensorInfo> info = info_of(first);
    const bool is_number = !fields.empty() && fields.front()->spec.type <= FieldType::real;
    if (info && !info->shape.empty() && !is_number) return tensor(values, fields, trail);
    if (first.is<Map>())
      return map(values, trail, [&](const Key& key) { return fields_inside(fields, key); });
    if (items_of(first) != nullptr && holds_tensor(first)) return list(values, fields, trail);
    if (!info && holds_tensor(first)) refuse(trail, "is an object that holds tensors");
    // A scalar describes the whole parameter, as a step count does.
    for (std::size_t i = 1; i < values.size(); ++i) {
      const Value number = number_of(first);
      if (number.is<None>() ? first != *values[i] : number != number_of(*values[i]))
        disagree(trail, i);
    }
    return first;
  }

  Value list(const Values& values, const Fields& fields, const Trail& trail) const {
    Value out = *values[0];
    std::vector<Value>& slots = to_items(out);
    for (std::size_t i = 0; i < slots.size(); ++i) {
      Values items;
      for (const Value* each : values) {
        if (items_of(*each) == nullptr || items_of(*each)->size() != slots.size())
          disagree(trail, items.size());
        items.push_back(&(*items_of(*each))[i]);
      }
      slots[i] = value(items, fields, trail / i);
    }
    return out;
  }

  c10::DimVector dims_of(const TensorInfo& info, const Box& box, const Fields& fields,
                         const Trail& trail) const {
    bool has_rule = false;
    for (const FieldRules* field : fields) {
      has_rule = has_rule || field->shape;
      if (!field->shape || field->spec.container != Container::none) continue;
      if (auto dims = followed_dims(*field, info.shape, box.sizes)) return *dims;
    }
    if (has_rule || info.shape != at::IntArrayRef(box.sizes)) {
      if (!has_rule && !fields.empty())
        raise(mismatch(Code::wrong_shape, trail.path(), "has shape", shape_text(info.shape),
                       shape_text(box.sizes)));
      refuse(trail, "has shape " + shape_text(info.shape) +
                        ", which does not follow the parameter's " + shape_text(box.sizes));
    }
    c10::DimVector dims(info.shape.size());
    std::iota(dims.begin(), dims.end(), 0);
    return dims;
  }

  Value tensor(const Values& values, const Fields& fields, const Trail& trail) const {
    const TensorInfo first = *info_of(*values[0]);
    const c10::DimVector dims = dims_of(first, shards_[0].box, fields, trail);
    const auto project = [&](const Box& box) {
      Box projected = Box::whole(first.shape);
      for (std::size_t i = 0; i < dims.size(); ++i) {
        if (dims[i] == kFollowsNone) continue;
        projected.offsets[i] = box.offsets[dims[i]];
        projected.sizes[i] = box.sizes[dims[i]];
      }
      return projected;
    };
    const Box wanted = project(target_);
    std::vector<Piece> pieces;
    std::int64_t covered = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Box& box = shards_[i].box;
      const Box held = project(box);
      const std::optional<TensorInfo> info = info_of(*values[i]);
      if (!info || info->dtype != first.dtype || info->shape != at::IntArrayRef(held.sizes))
        disagree(trail, i);
      if (info->sparse) refuse(trail, "is sparse");
      for (std::int64_t dim = 0; dim < std::ssize(box.sizes); ++dim) {
        const bool same_range =
            box.offsets[dim] == target_.offsets[dim] && box.sizes[dim] == target_.sizes[dim];
        if (!same_range && std::ranges::count(dims, dim) == 0)
          refuse(trail, c10::str("stands for all of dimension ", dim, " of ", box_text(box),
                                 ", and ", box_text(target_), " is wanted"));
      }
      const std::optional<Box> shared = intersection(held, wanted);
      if (!shared) continue;
      Value part = window(*values[i], shared->within(held));
      if (*shared == wanted) return part;
      covered += shared->numel();
      for (Piece& piece : pieces_at(part.as<Stored>(), shared->within(wanted)))
        pieces.push_back(std::move(piece));
    }
    if (covered != wanted.numel()) refuse(trail, "is not saved for all of " + box_text(target_));
    return assemble(first.dtype, wanted.sizes, std::move(pieces));
  }

  std::span<const ShardState> shards_;
  const Box& target_;
  const Schema* schema_;
};

}  // namespace

ParamState reshard(std::span<const ShardState> shards, const Box& target, const Schema* schema) {
  const ParamState& first = shards.front().state;
  for (const ShardState& shard : shards) {
    if (shard.state.dtype != first.dtype)
      fail(Code::wrong_dtype, "its shards have different dtypes");
  }
  return {.state = Resharder(shards, target, schema).state(),
          .shape = std::vector<std::int64_t>(target.sizes.begin(), target.sizes.end()),
          .dtype = first.dtype};
}

}  // namespace optstate::detail
