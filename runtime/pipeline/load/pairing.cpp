#include "pipeline/load/pairing.hpp"

#include "formats/layouts/select.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

// Whether the root entry as a whole stands for the only member, as a bare state_dict does.
bool is_bare(const Document& document, const std::vector<const Member*>& members,
             const LoadOptions& options) {
  const Value* const root =
      document.contains(kRootEntry) ? std::get_if<Value>(&document.at(kRootEntry)) : nullptr;
  if (members.size() != 1 || root == nullptr || !root->is<Map>()) return false;
  const Value* const named = root->as<Map>().find(members.front()->name);
  const bool is_module = members.front()->about.role == Role::module;
  if (named != nullptr && (named->is<Map>() || !is_module)) return false;
  return is_module || !options.key.empty();
}

void pair_member(const Member& member, const std::string& name, Entry saved, Pairings& out) {
  const Schema* const schema = member.about.schema;
  if (schema == nullptr && std::holds_alternative<StateTable>(saved)) {
    out.problems.push_back({.code = Code::wrong_type,
                            .message = "is an optimizer in the file, but not here",
                            .entry = member.name});
    return;
  }
  collect_problems(member.name, out.problems, [&] {
    if (schema != nullptr && std::holds_alternative<Value>(saved))
      saved = take_optimizer({{kRootEntry, saved}}, schema);
    out.pairs.push_back({member.name, &member, name, std::move(saved)});
  });
}

}  // namespace

Pairings pair_entries(Document document, const std::vector<Member>& all, Selection selection,
                      const LoadOptions& options) {
  std::vector<const Member*> members;
  for (const Member& member : all) {
    if (member.loads) members.push_back(&member);
  }
  Pairings out;
  if (selection == Selection::lone_optimizer) {
    const Member* const optimizer = members.front();
    out.pairs.push_back(
        {"", optimizer, "", take_optimizer(std::move(document), optimizer->about.schema)});
    return out;
  }
  if (!is_bare(document, members, options)) document = with_entries(std::move(document));
  std::vector<bool> claimed(document.size());
  for (const Member* member : members) {
    const std::string name =
        document.contains(member->name) || members.size() > 1 ? member->name : kRootEntry;
    if (!document.contains(name)) {
      out.missing.push_back(member->name);
      continue;
    }
    claimed[document.position(name)] = true;
    pair_member(*member, name, std::move(document.at(name)), out);
  }
  for (const auto& entry : document) {
    if (!claimed[document.position(entry.first)] && selection == Selection::all_entries)
      out.unexpected.push_back(entry.first);
  }
  return out;
}

}  // namespace optstate::detail
