#include "sharding/local_view.hpp"

#include <algorithm>
#include <set>

#include "state/failure.hpp"
#include "state/renaming.hpp"

namespace optstate::detail {

std::shared_ptr<const Object> with_renames(std::shared_ptr<const Object> module_class,
                                           const Renamer& renamer) {
  if (!module_class || !module_class->state.is<Map>()) return module_class;
  Object renamed = *module_class;
  for (auto& [name, attribute] : renamed.state.as<Map>()) {
    if (attribute.is<Map>()) attribute = renamed_parts(attribute.as<Map>(), renamer);
  }
  return std::make_shared<const Object>(std::move(renamed));
}

LocalView::LocalView(const SavedEntry& saved, const std::vector<LiveTensor>& live,
                     const Schema* schema, Loader& loader)
    : saved_(saved), live_(live), schema_(schema), loader_(loader) {
  if (saved.index().split == Split::by_leaf) return;  // It is taken as one value.
  Map names;
  for (const auto& item : saved.index().items) names.insert(item.first, {});
  Problems collisions;
  renamed_ = apply_renames(names, loader.renamer, collisions);
  if (!collisions.empty()) throw Error("", std::move(collisions));
  for (const auto& entry : names) new_names_.push_back(entry.first.name());
  match();
}

void LocalView::match() {
  Dict<std::size_t> by_name;
  for (std::size_t i = 0; i < new_names_.size(); ++i) by_name.insert(new_names_[i], i);
  const Renamer& rename = loader_.renamer;
  std::size_t position = 0;
  for (const auto& [name, item] : saved_.index().items) {
    for (const std::string& alias : item.aliases) by_name.insert(rename(alias), position);
    ++position;
  }
  Dict<std::size_t> holders;  // Of each item that a tensor takes whole.
  for (const LiveTensor& tensor : live_) {
    const std::size_t first = matches_.size();
    for (std::size_t i = 0; i < tensor.global_names.size(); ++i) {
      const std::size_t* const item = by_name.find(tensor.global_names[i]);
      if (item == nullptr ||
          std::ranges::count(std::span(matches_).subspan(first), *item, &Match::item) > 0)
        continue;
      const std::string box = part_name(new_names_[*item], tensor.box);
      const bool is_empty = tensor.box && tensor.box->numel() == 0;
      if (!holders.insert(box, matches_.size()) && !is_empty &&
          saved_.index().split == Split::by_param) {
        raise({.code = Code::ambiguous,
               .path = {tensor.names[i]},
               .message = "tied to " + matches_[holders.at(box)].local_name +
                          " in the file, but not here"});
      }
      matches_.push_back({*item, &tensor, tensor.names[i]});
    }
  }
}

std::vector<std::int64_t> LocalView::claims() const {
  std::vector<std::int64_t> numbers;
  for (const Match& match : matches_) add_claim(numbers, match.item, *match.tensor);
  return numbers;
}

std::optional<ParamState> LocalView::read(const Match& match) const {
  const std::string& name =
      saved_.index().items.begin()[static_cast<std::ptrdiff_t>(match.item)].first;
  return loader_.read(saved_, name, *match.tensor, schema_,
                      [&] { return loader_.live().as<Map>().find(match.local_name); });
}

StateTable LocalView::take_optimizer(Dict<ParamState> params,
                                     const std::vector<Match>& matches) const {
  const IndexEntry& index = saved_.index();
  StateDict state = index.outline;
  state.params = std::move(params);
  std::vector<std::vector<std::string>> local_names(index.items.size());
  for (const Match& match : matches) local_names[match.item].push_back(match.local_name);
  for (ParamGroup& group : state.groups) {
    for (const std::string& name : std::exchange(group.params, {})) {
      const std::vector<std::string>& own = local_names[index.items.position(name)];
      group.params.insert(group.params.end(), own.begin(), own.end());
      // A rank with only some of the parameters may group them in its own way.
      if (own.empty()) state.has_membership = false;
    }
  }
  if (const SavedPart* part = loader_.own_rest(saved_))
    state.global = std::get<StateTable>(saved_.file_of(*part)).global;
  return table_of(std::move(state));
}

Entry LocalView::take_whole() const {
  if (!is_optimizer(saved_.index().split)) return loader_.read_whole(saved_);
  const SavedPart* const part = loader_.own_rest(saved_);
  if (part == nullptr) fail(Code::missing, "was not saved by this rank");
  Entry entry = saved_.file_of(*part);
  Dict<std::string> local_names;
  for (const LiveTensor& tensor : live_) {
    for (std::size_t i = 0; i < tensor.global_names.size(); ++i)
      local_names.insert(part_name(tensor.global_names[i], tensor.box), tensor.names[i]);
  }
  const Renamer& rename = loader_.renamer;
  rename_params(std::get<StateTable>(entry), [&](const std::string& saved_name) {
    const std::string name = rename(saved_name);
    if (local_names.contains(name)) return local_names.at(name);
    raise({.code = Code::unsupported,
           .path = {name},
           .message = "is not held here; this optimizer's state runs across all of a rank's "
                      "parameters, so it loads only with the shards that saved it"});
  });
  return entry;
}

Entry LocalView::take(const std::vector<std::int64_t>& unclaimed) const {
  const Split split = saved_.index().split;
  if (split != Split::by_param && split != Split::by_tensor) return take_whole();
  Dict<ParamState> params;
  std::vector<Match> taken;
  Problems problems;
  // In the saved order, so that a load can see whether the live one is another.
  std::vector<Match> matches = matches_;
  if (split == Split::by_tensor) std::ranges::stable_sort(matches, {}, &Match::item);
  for (const Match& match : matches) {
    try {
      if (std::optional<ParamState> state = read(match)) {
        state->aliases.clear();
        params.insert(match.local_name, std::move(*state));
        taken.push_back(match);
      }
    } catch (const Error& error) {
      if (stops_all_items(error)) throw;
      problems.push_back(error.problems().front());
      Path& path = problems.back().path;
      if (split == Split::by_tensor) path.clear();
      path.emplace(path.begin(), match.local_name);
    }
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  std::set<std::string> local_names;
  for (const LiveTensor& tensor : live_)
    local_names.insert(tensor.names.begin(), tensor.names.end());
  for (const std::int64_t item : unclaimed) {
    // A shard may have this for its local name, and must not be given an empty state.
    std::string name = new_names_.at(item);
    while (local_names.contains(name)) name += " (global)";
    if (params.insert(name, {})) taken.push_back({static_cast<std::size_t>(item), nullptr, name});
  }
  if (split == Split::by_param) return take_optimizer(std::move(params), taken);
  Map tensors;
  tensors.subclass = with_renames(saved_.module_class(loader_.rank), loader_.renamer);
  for (const auto& [name, state] : params)
    tensors.insert(name, state.state.empty() ? Value() : module_value(state));
  return tensors;
}

}  // namespace optstate::detail
