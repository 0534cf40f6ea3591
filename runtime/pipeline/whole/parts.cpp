#include "pipeline/whole/parts.hpp"

#include <algorithm>
#include <set>

#include "state/failure.hpp"

namespace optstate::detail {
namespace {

std::string kind_of_part(const Member& part) {
  return part.name + '\0' + std::string(part.about.schema->kind());
}

std::string name_of_whole(const Member& part, const std::vector<std::string>& kinds) {
  const auto is_of_entry = [&](const std::string& kind) {
    return kind.starts_with(part.name + '\0');
  };
  const bool is_mixed =
      part.about.schema != nullptr && std::ranges::count_if(kinds, is_of_entry) > 1;
  return is_mixed ? c10::str(part.name, ".", part.about.schema->kind()) : part.name;
}

std::function<NamedTensors()> of_all(const std::vector<Member>& parts,
                                     std::function<NamedTensors()> Description::* source) {
  std::vector<std::function<NamedTensors()>> sources;
  for (const Member& part : parts) sources.push_back(part.about.*source);
  return [sources] {
    NamedTensors all;
    for (const auto& each : sources) std::ranges::move(each().items, std::back_inserter(all.items));
    return all;
  };
}

Description described_together(const std::vector<Member>& parts) {
  Description whole{.role = parts.front().about.role,
                    .tensors = of_all(parts, &Description::tensors),
                    .parameters = of_all(parts, &Description::parameters),
                    .schema = parts.front().about.schema,
                    .former_kinds = parts.front().about.former_kinds};
  for (const Member& part : parts) {
    whole.has_wrapped_names |= part.about.has_wrapped_names;
    whole.is_partial |= part.about.is_partial;
    whole.has_replicas |= part.about.has_replicas;
    whole.shards.insert(part.about.shards.begin(), part.about.shards.end());
    add_dims(whole.mesh, part.about.mesh);
  }
  return whole;
}

void require_joinable_parts(const Member& whole) {
  const Role role = whole.about.role;
  const auto has_role = [&](const Member& part) { return part.about.role == role; };
  if ((role != Role::module && role != Role::optimizer) ||
      !std::ranges::all_of(whole.parts, has_role))
    fail(Code::usage, "its parts must all be modules, or all be optimizers");
  if (whole.about.schema == nullptr) return;
  if (whole.split() != Split::by_param)
    fail(Code::unsupported, whole.about.schema->kind(),
         " state runs across all of an optimizer's parameters; add each as an entry of its own");
  std::set<std::string> names;
  const NamedTensors params = whole.about.tensors();
  for (const auto& [name, param] : params.items) {
    if (!names.insert(name).second)
      raise({.code = Code::ambiguous,
             .path = {name},
             .message = "is in two of its parts; give each layer its name in the whole model"});
  }
}

}  // namespace

std::vector<std::string> kinds_of_parts(const std::vector<Member>& members) {
  std::set<std::string> kinds;
  for (const Member& member : members) {
    if (member.is_part && member.about.schema != nullptr) kinds.insert(kind_of_part(member));
  }
  return {kinds.begin(), kinds.end()};
}

std::vector<Member> with_parts_joined(std::vector<Member> members,
                                      const std::vector<std::string>& kinds) {
  std::vector<Member> joined;
  Dict<std::size_t> positions;
  for (Member& member : members) {
    if (!member.is_part) {
      joined.push_back(std::move(member));
      continue;
    }
    member.name = name_of_whole(member, kinds);
    if (positions.insert(member.name, joined.size()))
      joined.push_back({member.name, nullptr, member.loads, member.adjust});
    joined[positions.at(member.name)].parts.push_back(std::move(member));
  }
  for (const auto& [name, position] : positions) {
    Member& whole = joined[position];
    if (whole.parts.size() == 1) {
      whole = Member(whole.parts.front());
    } else {
      whole.about = described_together(whole.parts);
    }
  }
  return joined;
}

void require_joinable(const std::vector<Member>& members) {
  Problems problems;
  std::set<std::string> names;
  for (const Member& member : members) {
    collect_problems(member.name, problems, [&] {
      if (!names.insert(member.name).second) fail(Code::usage, "two entries have this name");
      if (!member.parts.empty()) require_joinable_parts(member);
    });
  }
  if (!problems.empty()) throw Error("", std::move(problems));
}

}  // namespace optstate::detail
