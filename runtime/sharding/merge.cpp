#include "sharding/merge.hpp"

#include <algorithm>

#include "schema/embedded.hpp"
#include "sharding/leaves.hpp"
#include "sharding/live_tensor.hpp"
#include "sharding/saved_entry.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

std::string name_of_copy(const std::string& name, const Item& item, const SavedPart& part,
                         Copies copies) {
  if (item.shape) return part_name(name, part.box);
  return item.is_per_rank() && copies == Copies::apart ? c10::str(name, "@", part.rank) : name;
}

Problem differing(Path path) {
  return {.code = Code::ambiguous,
          .path = std::move(path),
          .message = "differs between the ranks that saved it"};
}

// One state if the item can be merged, else one for each part.
Dict<ParamState> merged_item(const SavedEntry& saved, const std::string& name, const Item& item,
                             const Schema* schema, Problems& apart, Copies copies) {
  try {
    if (item.shape)
      return {{name, saved.read_box(name, item, *item.shape, Box::whole(*item.shape), schema)}};
    if (item.is_per_rank()) apart.push_back(differing({name}));
  } catch (const Error& error) {
    if (error.code() != Code::unsupported) throw;
    apart.push_back(error.problems().front());
    apart.back().path.emplace(apart.back().path.begin(), name);
  }
  Dict<ParamState> parts;
  for (const SavedPart& part : *item.parts)
    parts.insert(name_of_copy(name, item, part, copies), saved.read(name, item, part));
  return parts;
}

Entry merged_module(const SavedEntry& saved, Problems& apart, Copies copies) {
  Map tensors;
  tensors.subclass = saved.module_class(0);
  for (const auto& [name, item] : saved.index().items) {
    for (const auto& [own_name, state] : merged_item(saved, name, item, nullptr, apart, copies))
      tensors.insert(own_name, module_value(state));
  }
  for (const auto& [name, item] : saved.index().items) {
    for (const std::string& alias : item.aliases) {
      if (tensors.contains(name)) tensors.insert(alias, tensors.at(name));
    }
  }
  return tensors;
}

// All ranks' leaves. One that differs between them becomes a Map of each one's.
Value merged_tree(const SavedEntry& saved, Problems& apart, Copies copies) {
  Value outline = saved.outline(0);
  for (const SavedPart& part : *saved.index().rest->parts) {
    add_missing(outline, saved.outline(part.rank));
  }
  std::size_t placed = 0;
  Value tree = filled(outline, [&](const std::string& name, bool /*is_tensor*/) {
    ++placed;
    Map each;
    for (const auto& [own_name, state] :
         merged_item(saved, name, saved.index().items.at(name), nullptr, apart, copies))
      each.insert(own_name.substr(name.size()), module_value(state));
    return each.contains("") ? each.at("") : Value(each);
  });
  if (placed == saved.index().items.size()) return tree;
  // The ranks' trees have different forms, so only the leaves' names can hold them all.
  apart.push_back(differing({}));
  Problems known;
  Map leaves = std::get<Value>(merged_module(saved, known, copies)).as<Map>();
  leaves.subclass.reset();
  return leaves;
}

bool is_each_ranks_own(const IndexEntry& tree) {
  const auto any = [&](const auto& holds) {
    return std::ranges::any_of(tree.items, holds, &Dict<Item>::value_type::second);
  };
  return any(std::mem_fn(&Item::is_per_rank)) &&
         !any([](const Item& item) { return item.shape.has_value(); });
}

Entry merged_optimizer(const SavedEntry& saved, Problems& apart) {
  const IndexEntry& index = saved.index();
  StateDict state = index.outline;
  StateTable described = table_of({.kind = state.kind, .version = state.version});
  described.schema = saved.schema_bytes();
  for (const auto& item : index.items) described.add_row(item.first);
  std::optional<Schema> schema = schema_for(described);
  if (schema && schema->version() != state.version) schema.reset();
  Dict<std::vector<std::string>> names;
  for (const auto& [name, item] : index.items) {
    for (auto& [own_name, param] :
         merged_item(saved, name, item, schema ? &*schema : nullptr, apart, Copies::apart)) {
      if (own_name == name) param.aliases = item.aliases;
      names[name].push_back(own_name);
      state.params.insert(own_name, std::move(param));
    }
  }
  for (ParamGroup& group : state.groups) {
    for (const std::string& name : std::exchange(group.params, {}))
      group.params.insert(group.params.end(), names.at(name).begin(), names.at(name).end());
  }
  if (index.rest) {
    state.global = std::get<StateTable>(saved.file_of(index.rest->parts->front())).global;
    for (const SavedPart& part : std::span(*index.rest->parts).subspan(1))
      state.global.insert(c10::str("@", part.rank),
                          std::get<StateTable>(saved.file_of(part)).global);
    if (index.rest->is_per_rank()) apart.push_back(differing({"global"}));
  }
  StateTable merged = table_of(std::move(state));
  merged.schema = described.schema;
  return merged;
}

}  // namespace

Document merge_sharded(const Opened& opened, Problems& apart, Copies copies) {
  ShardedSource source(opened);
  Document document;
  for (const auto& [name, index] : source.index().entries) {
    const SavedEntry saved(source, name);
    const std::size_t earlier = apart.size();
    if (index.split == Split::by_param) {
      document.insert(name, merged_optimizer(saved, apart));
    } else if (index.split == Split::by_tensor) {
      document.insert(name, merged_module(saved, apart, copies));
    } else if (index.split == Split::by_leaf &&
               (copies == Copies::united || !is_each_ranks_own(index))) {
      document.insert(name, merged_tree(saved, apart, copies));
    } else if (index.split == Split::by_leaf) {
      apart.push_back(differing({}));
      for (int rank = 0; rank < saved.rank_count(); ++rank) {
        if (std::optional<Value> own = saved.value_of(rank))
          document.insert(c10::str(name, "@", rank), *std::move(own));
      }
    } else {
      if (index.rest->is_per_rank()) apart.push_back(differing({}));
      if (index.rest->is_per_rank() && is_optimizer(index.split))
        apart.back().code = Code::unsupported;
      for (const SavedPart& part : *index.rest->parts) {
        const Entry& own = saved.file_of(part);
        if (!document.insert(name_of_copy(name, *index.rest, part, copies), own) &&
            index.split == Split::not_at_all)
          add_missing(std::get<Value>(document.at(name)), std::get<Value>(own));
      }
    }
    if (name == kGeneratorsEntry) apart.resize(earlier);  // Ranks are meant to differ in those.
    for (std::size_t i = earlier; i < apart.size(); ++i) apart[i].entry = name;
  }
  return document;
}

void keep_those_under(const std::string& key, Problems& apart) {
  std::erase_if(apart,
                [&](const Problem& each) { return !key.empty() && !key.starts_with(each.entry); });
}

void require_merged(Problems apart) {
  std::erase_if(apart, [](const Problem& each) { return each.code != Code::unsupported; });
  if (!apart.empty()) throw Error("", std::move(apart));
}

}  // namespace optstate::detail
