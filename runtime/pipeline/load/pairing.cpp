#include "pipeline/load/pairing.hpp"

#include <algorithm>

#include "formats/layouts/other_layouts.hpp"
#include "formats/layouts/python_layout.hpp"
#include "formats/layouts/select.hpp"
#include "pipeline/run.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

std::vector<const Member*> added_members_that_load(const std::vector<Member>& all) {
  std::vector<const Member*> members;
  for (const Member& member : all) {
    if (member.loads && !member.is_implicit) members.push_back(&member);
  }
  return members;
}

// Whether the root entry as a whole stands for the only member, as a bare state_dict does.
bool is_bare(const Document& document, const std::vector<const Member*>& members,
             const LoadOptions& options) {
  const Value* const root =
      document.contains(kRootEntry) ? std::get_if<Value>(&document.at(kRootEntry)) : nullptr;
  if (members.size() != 1 || root == nullptr || !root->is<Map>()) return false;
  const Value* const named = root->as<Map>().find(members.front()->name);
  const bool is_module = members.front()->about.role == Role::module;
  if (named != nullptr && (named->is<Map>() || !is_module)) return false;
  return is_module || !options.key.value_or("").empty();
}

// torch::save nests a module's children, which then pass for entries.
bool holds_children_of(const Document& document, const Member& member) {
  const auto is_plain = [](const Document::value_type& item) {
    return std::holds_alternative<Value>(item.second) && !is_implicit_entry(item.first);
  };
  if (member.about.role != Role::module || document.contains(member.name) ||
      !std::ranges::all_of(document, is_plain))
    return false;
  return std::ranges::any_of(member.about.tensors().items, [&](const NamedTensors::Item& item) {
    return document.contains(std::string_view(item.first).substr(0, item.first.find('.')));
  });
}

void pair_member(const Member& member, const std::string& name, Entry saved,
                 const LoadOptions& options, Pairings& out) {
  const Schema* const schema = member.about.schema;
  if (schema == nullptr && !member.about.steps && std::holds_alternative<StateTable>(saved)) {
    out.problems.push_back({.code = Code::wrong_type,
                            .message = "is an optimizer in the file, but not here",
                            .entry = member.name});
    return;
  }
  collect_problems(member.name, out.problems, [&] {
    if (auto* value = std::get_if<Value>(&saved); value && member.about.role == Role::module)
      name_nested_tensors(*value, member.about.tensors);
    if (schema != nullptr && std::holds_alternative<Value>(saved))
      saved = take_optimizer({{kRootEntry, saved}}, schema);
    out.pairs.push_back(
        {member.name, &member, name, std::move(saved), options_for(member, options)});
  });
}

}  // namespace

Value state_of_container(StateTable saved) {
  const Value parts = take_from_envelope(saved, "optstate_parts");
  const Value* const tree = parts.is<Map>() ? parts.as<Map>().find("tree") : nullptr;
  if (tree == nullptr) fail(Code::wrong_type, "is an optimizer in the file, but not here");
  return *tree;
}

LoadOptions options_for(const Member& member, LoadOptions options) {
  if (member.adjust) member.adjust(options);
  return options;
}

Document with_entries_for(Document document, const std::vector<Member>& all, Selection selection,
                          const LoadOptions& options) {
  const std::vector<const Member*> members = added_members_that_load(all);
  if (members.size() == 1 && holds_children_of(document, *members.front()))
    return {{kRootEntry, root_of(document)}};
  const bool is_one_thing =
      selection == Selection::lone_optimizer || is_bare(document, members, options);
  return is_one_thing ? std::move(document) : with_entries(std::move(document));
}

Pairings pair_entries(Document document, const std::vector<Member>& all, Selection selection,
                      const LoadOptions& options) {
  const std::vector<const Member*> members = added_members_that_load(all);
  Pairings out;
  if (selection == Selection::lone_optimizer) {
    const Member* const optimizer = members.front();
    out.pairs.push_back(
        {"", optimizer, "", take_optimizer(std::move(document), optimizer->about.schema), options});
    return out;
  }
  std::vector<bool> claimed(document.size());
  for (const Member& member : all) {
    const bool may_be_root = members.size() == 1 && !member.is_implicit;
    const std::string name =
        document.contains(member.name) || !may_be_root ? member.name : kRootEntry;
    if (member.loads && document.contains(name)) {
      claimed[document.position(name)] = true;
      pair_member(member, name, std::move(document.at(name)), options, out);
    } else if (member.is_implicit) {
      out.pairs.push_back({name, &member, name, Value(Map()), options_for(member, options), false});
    } else if (member.loads) {
      out.missing.push_back(&member);
    }
  }
  for (const auto& [name, entry] : document) {
    if (!claimed[document.position(name)] && selection == Selection::all_entries &&
        !is_implicit_entry(name) && !is_among(name, options.skip))
      out.unexpected.push_back(name);
  }
  for (const std::string& name : options.skip) {
    const auto is_it = [&](const std::string& entry) { return is_among(entry, {name}); };
    if (std::ranges::none_of(all, is_it, &Member::name) &&
        std::ranges::none_of(document, is_it, &Document::value_type::first))
      out.problems.push_back(
          {.code = Code::usage, .message = "skip has '" + name + "', which is no entry"});
  }
  return out;
}

}  // namespace optstate::detail
