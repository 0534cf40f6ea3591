#include "sharding/loader.hpp"

#include <algorithm>

#include "state/walk.hpp"

namespace optstate::detail {
namespace {

ParamState as_state(Value value) { return {.state = {{"tensor", std::move(value)}}}; }

// Such a tensor is a shard that nobody declared, and no rank's stands for another's.
void require_live_shapes(const Value& taken, const Value& live) {
  Dict<at::Tensor> by_path;
  visit_tensors(live, {}, [&](const Trail& trail, const Value& tensor) {
    by_path.insert(to_string(trail.path()), tensor.as<at::Tensor>());
  });
  visit_tensors(taken, {}, [&](const Trail& trail, const Value& tensor) {
    const at::Tensor* const own = by_path.find(to_string(trail.path()));
    if (own != nullptr && own->numel() > 0 && own->sizes() != info_of(tensor)->shape)
      raise(mismatch(Code::wrong_shape, trail.path(), "had on the first rank the shape",
                     shape_text(info_of(tensor)->shape), shape_text(own->sizes())));
  });
}

// One saving rank for each rank of the entry's mesh, or -1.
std::vector<int> savers_of(const SavedEntry& saved) {
  const std::optional<PerRanks>& per = saved.index().per;
  std::vector<int> savers(per ? per->size : saved.rank_count(), -1);
  for (int rank = saved.rank_count() - 1; rank >= 0; --rank) {
    if (const std::int64_t place = per ? per->places[rank] : rank; place >= 0) savers[place] = rank;
  }
  return savers;
}

}  // namespace

OtherRanks Loader::policy() const {
  if (const auto* given = std::get_if<OtherRanks>(&options.on_other_ranks)) return *given;
  return options.allow_first_rank_values ? OtherRanks::first : OtherRanks::refuse;
}

void Loader::refuse(const SavedEntry& saved) const {
  fail(Code::unsupported, "differs between the ", saved.rank_count(),
       " ranks that saved it, so it loads only on as many, in the same mesh: ", other_ranks,
       is_optimizer(saved.index().split)
           ? ""
           : "; add it with per or on_other_ranks, or set allow_first_rank_values");
}

std::optional<ParamState> Loader::read(const SavedEntry& saved, const std::string& name,
                                       const LiveTensor& tensor, const Schema* schema,
                                       const std::function<const Value*()>& now) {
  const Item& item = saved.index().items.at(name);
  const auto as_it_is = [&] { return now() ? std::optional(as_state(*now())) : std::nullopt; };
  if (tensor.is_absent && can_do_without) return std::nullopt;
  if (tensor.is_absent) return schema != nullptr ? ParamState() : as_it_is();
  if (item.is_per_rank() && can_do_without && (tensor.box || !other_ranks.empty()))
    return ParamState();
  if (item.is_per_rank() && tensor.box)
    fail(Code::unsupported, "is a shard here, but was saved as each rank's own value");
  if (item.shape || tensor.box) {
    const StateDict& outline = saved.index().outline;
    // The rules of another version or kind would not describe these fields.
    const bool has_rules =
        schema != nullptr && (outline.version == 0 || outline.version == schema->version());
    // Whether a whole tensor may have another shape is for the load's policies to say.
    const c10::DimVector& shape = tensor.box ? tensor.shape : *item.shape;
    return saved.read_box(name, item, shape, tensor.box.value_or(Box::whole(shape)),
                          has_rules ? schema : nullptr);
  }
  if (!item.is_per_rank() || other_ranks.empty()) {
    const SavedPart* const part = saved.part_of(item, rank);
    return part == nullptr ? std::nullopt : std::optional(saved.read(name, item, *part));
  }
  if (schema != nullptr || policy() == OtherRanks::refuse) refuse(saved);
  const std::string what =
      (name.empty() ? "it" : name) + " differed between the saving ranks, and ";
  if (policy() == OtherRanks::keep_live) {
    details.notes.push_back(what + "stays as it is");
    return as_it_is();
  }
  details.notes.push_back(what + "every rank gets the first one's");
  ParamState first = saved.read(name, item, item.parts->front());
  if (saved.index().split == Split::by_leaf && now())
    require_live_shapes(module_value(first), *now());
  return first;
}

const SavedPart* Loader::own_rest(const SavedEntry& saved) const {
  const std::optional<Item>& rest = saved.index().rest;
  if (rest && rest->is_per_rank() && !other_ranks.empty()) refuse(saved);
  return rest ? saved.part_of(*rest, rank) : nullptr;
}

Value Loader::read_whole(const SavedEntry& saved) {
  const std::optional<PerRanks>& before = saved.index().per;
  const std::optional<MeshRank>& per = options.per;
  const std::vector<int> savers = savers_of(saved);
  const auto value_of_rank = [&](int saver) {
    std::optional<Value> value = saver < 0 ? std::nullopt : saved.value_of(saver);
    if (!value) fail(Code::missing, "was not saved by this rank");
    return *std::move(value);
  };
  if (!before && !per && !has_rank_policy(options) && !saved.differs_by_rank())
    return value_of_rank(0);
  if (other_ranks.empty() &&
      (!before || !per || (before->size == per->size && before->places[rank] == per->rank)))
    return value_of_rank(rank);
  if (!per || (!before && savers.size() > 1) || std::ssize(savers) != per->size)
    return read_for_other_ranks(saved, savers);
  const auto is_peer = [&](const SavedPart& part) {
    return before->places[part.rank] == per->rank;
  };
  if (before && std::ranges::count_if(*saved.index().rest->parts, is_peer) > 1)
    details.warnings.push_back(c10::str("differed between the ranks that were rank ", per->rank,
                                        " of its mesh, and gets the first one's"));
  return value_of_rank(savers[per->rank]);
}

Value Loader::read_for_other_ranks(const SavedEntry& saved, const std::vector<int>& savers) {
  const std::string change = saved.index().per && options.per
                                 ? c10::str("it was saved for ", counted(savers.size(), "rank"),
                                            " of a mesh, and that now has ", options.per->size)
                                 : other_ranks;
  const bool deals = std::holds_alternative<Deal>(options.on_other_ranks);
  if (!deals && policy() == OtherRanks::refuse) {
    if (saved.differs_by_rank() && !saved.index().per && !options.per) refuse(saved);
    fail(Code::unsupported, "belongs to one rank, and ", change,
         "; add it with on_other_ranks, to say what each rank gets");
  }
  if (!deals && policy() == OtherRanks::keep_live) {
    details.notes.push_back("stays as it is, since " + change);
    details.use = ViewDetails::Use::leave_out;
    return {};
  }
  List all;
  for (const int saver : savers) {
    if (saver < 0 || (!deals && !all.empty())) continue;
    if (std::optional<Value> value = saved.value_of(saver)) all.push_back(*std::move(value));
  }
  if (all.empty()) fail(Code::bad_format, "no rank's file has all of it");
  details.notes.push_back(
      (deals ? "is dealt out anew, since " : "every rank gets the first one's, since ") + change);
  if (deals) {
    details.use = ViewDetails::Use::deal;
    return all;
  }
  require_live_shapes(all.front(), live());
  return all.front();
}

}  // namespace optstate::detail
