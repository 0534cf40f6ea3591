#include "sharding/saved_entry.hpp"

#include <algorithm>

#include "formats/dcp/dcp_ranks.hpp"
#include "formats/native/native.hpp"
#include "formats/sharded/sharded_files.hpp"
#include "sharding/leaves.hpp"
#include "sharding/live_tensor.hpp"
#include "sharding/reshard.hpp"
#include "state/walk.hpp"

namespace optstate::detail {

ShardedSource::ShardedSource(const Opened& opened)
    : directory_(opened.location), index_(index_in(opened.document)) {}

const Entry& ShardedSource::entry_in(int rank, const std::string& name) {
  const std::string file_name = rank_file_name(rank, index_.id);
  try {
    if (!is_open(rank)) {
      naming_file(file_name, [&] {
        const std::shared_ptr<Input> file = directory_.open_part(file_name, pool_);
        Document document = read_native(file);
        if (static_cast<std::int64_t>(read_header(*file).checksum) != index_.checksums.at(rank))
          fail(Code::damaged, "the file is not the one that the manifest was written for");
        attach_dcp_items(document, directory_, pool_);
        files_.emplace(rank, std::move(document));
      });
    }
  } catch (const Error&) {
    if (committed_id(directory_).value_or(index_.id) == index_.id || is_dcp(directory_)) throw;
    fail(Code::busy, "it was replaced or removed while it was being opened; load it again");
  }
  const Entry* const entry = files_.at(rank).find(name);
  const bool wants_optimizer = is_optimizer(index_.entries.at(name).split);
  if (entry == nullptr || std::holds_alternative<StateTable>(*entry) != wants_optimizer)
    fail(Code::bad_format, file_name, " lacks the entry '", name, "'");
  return *entry;
}

SavedEntry::SavedEntry(ShardedSource& source, const std::string& name)
    : source_(&source),
      name_(name),
      index_(std::shared_ptr<void>(), &source.index().entries.at(name)) {}

SavedEntry::SavedEntry(Entry whole, Split split) : whole_(std::move(whole)) {
  const Item one{.parts = std::make_shared<const std::vector<SavedPart>>(1, SavedPart{0, {}})};
  IndexEntry index{.split = split, .rest = one};
  if (split == Split::by_param) {
    const auto& state = std::get<StateTable>(whole_);
    index.outline = {
        .kind = state.kind, .version = state.version, .has_membership = state.has_membership};
    for (std::size_t i = 0; i < state.groups.size(); ++i)
      index.outline.groups.push_back(state.group(i));
    for (std::size_t row = 0; row < state.size(); ++row)
      (index.items[state.name(row)] = one)
          .aliases.assign(state.aliases(row).begin(), state.aliases(row).end());
  } else if (is_by_name(split)) {
    if (split == Split::by_leaf) whole_ = Value(leaves_of(std::get<Value>(whole_)));
    for (const auto& entry : std::get<Value>(whole_).as<Map>())
      index.items.insert(key_text(entry.first), one);
  }
  index_ = std::make_shared<const IndexEntry>(std::move(index));
}

int SavedEntry::rank_count() const {
  return source_ == nullptr ? 1 : static_cast<int>(source_->index().checksums.size());
}

const Entry& SavedEntry::file_of(const SavedPart& part) const {
  return source_ == nullptr ? whole_ : source_->entry_in(part.rank, name_);
}

const SavedPart* SavedEntry::part_of(const Item& item, int rank) const {
  const std::vector<SavedPart>& parts = *item.parts;
  if (!item.is_per_rank()) return &parts.front();
  auto own = std::ranges::find(parts, rank, &SavedPart::rank);
  if (const std::optional<PerRanks>& per = index_->per;
      own == parts.end() && per && per->places.at(rank) >= 0)
    own = std::ranges::find(parts, per->places[rank],
                            [&](const SavedPart& part) { return per->places[part.rank]; });
  return own == parts.end() ? nullptr : &*own;
}

bool SavedEntry::differs_by_rank() const {
  return index_->rest->is_per_rank() || std::ranges::any_of(index_->items, [](const auto& item) {
           return item.second.is_per_rank();
         });
}

std::optional<Value> SavedEntry::value_of(int rank) const {
  const SavedPart* const rest = part_of(*index_->rest, rank);
  if (rest == nullptr) return std::nullopt;
  if (index_->split != Split::by_leaf) return std::get<Value>(file_of(*rest));
  bool is_complete = true;
  Value tree = filled(outline(rank), [&](const std::string& name, bool /*is_tensor*/) {
    const Item& item = index_->items.at(name);
    if (item.shape)
      return module_value(read_box(name, item, *item.shape, Box::whole(*item.shape), nullptr));
    const SavedPart* const part = part_of(item, rank);
    is_complete = is_complete && part != nullptr;
    return is_complete ? module_value(read(name, item, *part)) : Value();
  });
  return is_complete ? std::optional(std::move(tree)) : std::nullopt;
}

Value SavedEntry::outline(int rank) const {
  const std::shared_ptr<const Object> beside = module_class(rank);
  if (!beside) fail(Code::bad_format, "its leaves have no outline");
  return outline_in(*beside);
}

std::string SavedEntry::schema_bytes() const {
  if (index_->items.empty()) return "";
  const std::vector<SavedPart>& parts = *index_->items.begin()->second.parts;
  const auto open = std::ranges::find_if(parts, [&](const SavedPart& part) {
    return source_ == nullptr || source_->is_open(part.rank);
  });
  return std::get<StateTable>(file_of(open == parts.end() ? parts.front() : *open)).schema;
}

std::shared_ptr<const Object> SavedEntry::module_class(int rank) const {
  if (!index_->rest) return nullptr;
  const std::vector<SavedPart>& parts = *index_->rest->parts;
  const auto own = std::ranges::find(parts, rank, &SavedPart::rank);
  return std::get<Value>(file_of(own == parts.end() ? parts.front() : *own)).as<Map>().subclass;
}

ParamState SavedEntry::read(const std::string& name, const Item& item,
                            const SavedPart& part) const {
  const std::string in_file = item.shape ? part_name(name, part.box) : name;
  const Entry& entry = file_of(part);
  if (const auto* state = std::get_if<StateTable>(&entry)) {
    if (const std::size_t row = state->find(in_file); row != kNoRow) return state->param(row);
  } else if (const Map* tensors = std::get<Value>(entry).get_if<Map>();
             tensors && tensors->contains(in_file)) {
    ParamState wrapped{.state = {{"tensor", tensors->at(in_file)}}};
    if (const auto info = info_of(module_value(wrapped))) wrapped.shape = info->shape.vec();
    return wrapped;
  }
  fail(Code::bad_format, "is not in the file of rank ", part.rank, ", where the manifest has it");
}

ParamState SavedEntry::read_box(const std::string& name, const Item& item, at::IntArrayRef shape,
                                const Box& box, const Schema* schema) const {
  const auto require_shape = [](at::IntArrayRef saved, at::IntArrayRef live) {
    if (saved != live)
      raise(mismatch(Code::wrong_shape, {}, "was saved with shape", shape_text(saved),
                     shape_text(live)));
  };
  if (item.shape) require_shape(*item.shape, shape);
  const auto shard_of = [&](const SavedPart& part) {
    ShardState shard{item.shape ? part.box : Box::whole(shape), read(name, item, part)};
    if (shard.state.shape) require_shape(*shard.state.shape, shard.box.sizes);
    return shard;
  };
  const std::vector<SavedPart>& parts = *item.parts;
  if (const auto same = std::ranges::find(parts, box, &SavedPart::box);
      item.shape && same != parts.end())
    return shard_of(*same).state;
  if (!item.shape && box == Box::whole(shape)) return shard_of(parts.front()).state;

  std::vector<ShardState> shards;
  for (const SavedPart& part : parts) {
    if (!item.shape || intersection(part.box, box)) shards.push_back(shard_of(part));
  }
  if (shards.empty()) {
    // An empty box still needs the fields and the step: from a file that is open, if one has them.
    shards.push_back(shard_of(*std::ranges::max_element(parts, {}, [&](const SavedPart& part) {
      return std::pair(part.box.numel() > 0, source_->is_open(part.rank));
    })));
  }
  return reshard(shards, box, schema);
}

}  // namespace optstate::detail
