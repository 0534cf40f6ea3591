#include "pipeline/entry_keys.hpp"

#include "formats/layouts/other_layouts.hpp"
#include "formats/layouts/python_layout.hpp"
#include "formats/layouts/select.hpp"
#include "pipeline/load/pairing.hpp"
#include "pipeline/run.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// As libtorch's archive has a submodule without tensors.
bool is_hollow(const Value& value) {
  return value.is<Map>() && !value.as<Map>().subclass &&
         std::ranges::all_of(value.as<Map>(), is_hollow, &Map::value_type::second);
}

// A dict or an optimizer beside a module's tensors is an entry of its own.
bool suits_top_level(const Member& member, const std::string& name, const Entry& entry) {
  const Value* const value = std::get_if<Value>(&entry);
  if (member.about.role != Role::module || name.ends_with("_extra_state") ||
      (value != nullptr && (!value->is<Map>() || is_hollow(*value))))
    return true;
  return value != nullptr && std::ranges::any_of(member.about.tensors().items, [&](auto& item) {
           return is_among(item.first, {name});
         });
}

// The only module that the file lacks by name, if the top level has tensors of that.
const Member* module_on_top(const Document& document, const std::vector<Member>& members) {
  const auto is_absent = [&](const Member& member) {
    return member.loads && !member.is_implicit && member.about.role == Role::module &&
           !document.contains(member.name) && !member.own_options().key;
  };
  if (std::ranges::count_if(members, is_absent) != 1) return nullptr;
  const Member& module = *std::ranges::find_if(members, is_absent);
  const auto is_there = [&](const NamedTensors::Item& item) {
    const Value* const value = std::get_if<Value>(document.find(item.first));
    return value != nullptr && info_of(*value);
  };
  return std::ranges::any_of(module.about.tensors().items, is_there) ? &module : nullptr;
}

// ".KIND", if it is one kind of a list of optimizers that has several.
std::string kind_suffix(const Member& member) {
  const Member& part = member.each().front();
  if (!part.is_part || part.about.schema == nullptr) return "";
  const std::string suffix = c10::str(".", part.about.schema->kind());
  return member.name.ends_with(suffix) ? suffix : "";
}

// Such a list is one flat dict in torchtitan's files, and an entry for each kind here.
void split_by_kind(Document& document, const std::vector<Member>& members,
                   Dict<std::string>& keys) {
  for (const Member& member : members) {
    const std::size_t suffix = kind_suffix(member).size();
    if (suffix == 0 || !member.loads) continue;
    const auto without_suffix = [&](const std::string& s) {
      return s.substr(0, s.size() - suffix);
    };
    const std::string list = without_suffix(member.name);
    const std::string key =
        keys.contains(member.name) ? without_suffix(keys.at(member.name)) : list;
    const Value* const flat = std::get_if<Value>(document.find(key));
    if (flat == nullptr || !flat->is<Map>() || !has_flat_optimizer(flat->as<Map>())) continue;
    for (auto& [kind, part] : flat_keys_by_kind(flat->as<Map>()))
      document.insert(list + "." + kind, Value(std::move(part)));
    document.erase(key);
    for (const Member& other : members) {
      if (other.name == list + kind_suffix(other)) keys.erase(other.name);
    }
  }
}

}  // namespace

Dict<std::string> keys_of(const std::vector<Member>& members) {
  Dict<std::string> keys;
  for (const Member& member : members) {
    const std::optional<std::string> key = member.own_options().key;
    if (key && !member.is_implicit) keys.insert(member.name, *key + kind_suffix(member));
  }
  return keys;
}

Document taken_from_keys(Document document, const Format& format,
                         const std::vector<Member>& members, const LoadOptions& options) {
  Dict<std::string> keys = keys_of(members);
  split_by_kind(document, members, keys);
  if (std::ranges::none_of(keys, [](const auto& item) { return item.second.empty(); })) {
    if (const Member* const module = module_on_top(document, members))
      keys.insert(module->name, "");
  }
  if (keys.empty()) return document;
  const Value* const root = std::get_if<Value>(document.find(kRootEntry));
  // A state_dict's class has its modules' versions.
  const auto root_class = root != nullptr && root->is<Map>() ? root->as<Map>().subclass : nullptr;
  const bool is_own = format == Format::native || format == Format::sharded;
  document = with_entries(std::move(document));
  Document found;
  Document rest = document;
  Problems problems;
  std::vector<const Member*> on_top;
  for (const Member& member : members) {
    const std::string* const key = keys.find(member.name);
    const bool has_name = is_own && document.contains(member.name);
    if (key != nullptr && key->empty() && !has_name && format != Format::sharded) {
      on_top.push_back(&member);
      continue;
    }
    Problems absent;
    if (key != nullptr && !key->empty()) {
      collect_problems(member.name, absent,
                       [&] { found.insert(member.name, select(document, *key).at(kRootEntry)); });
      for (const auto& [name, entry] : document) {
        if (absent.empty() && is_among(*key, {name})) rest.erase(name);
      }
    }
    if (!absent.empty() && !has_name) {
      if (member.loads && !options_for(member, options).allow_missing)
        problems.push_back(absent.front());
    } else if (document.contains(member.name)) {
      found.insert(member.name, document.at(member.name));
      rest.erase(member.name);
    }
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  for (const Member* const member : on_top) {
    Document own;
    Document others;
    for (auto& [name, entry] : rest) {
      const bool is_taken = !is_implicit_entry(name) && !is_among(name, options.skip) &&
                            suits_top_level(*member, name, entry);
      (is_taken ? own : others).insert(name, std::move(entry));
    }
    rest = std::move(others);
    if (own.empty()) continue;
    Value taken = root_of(own);
    if (root_class && taken.is<Map>()) taken.as<Map>().subclass = root_class;
    found.insert(member->name, std::move(taken));
  }
  // A member whose key leads nowhere must not get what happens to have its name.
  for (auto& [name, entry] : rest)
    found.insert(keys.contains(name) ? name + " (by name)" : name, std::move(entry));
  return found;
}

}  // namespace optstate::detail
