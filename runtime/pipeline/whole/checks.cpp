#include "pipeline/whole/checks.hpp"

#include <algorithm>

#include "formats/layouts/python_layout.hpp"
#include "pipeline/load/load.hpp"
#include "pipeline/save/save.hpp"
#include "pipeline/whole/names.hpp"
#include "sharding/collective.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

bool any_within(const Value& value, const std::function<bool(const Value&)>& is_wanted) {
  const auto has = [&](const Value& item) { return any_within(item, is_wanted); };
  if (const std::vector<Value>* items = items_of(value))
    return is_wanted(value) || std::ranges::any_of(*items, has);
  const Map* const map = value.get_if<Map>();
  return map != nullptr &&
         (is_wanted(value) || std::ranges::any_of(*map, has, &Map::value_type::second));
}

// An entry may reach its scheduler in ways that its description does not show.
bool holds_a_schedule(const Planned& entry) {
  return entry.member->about.role == Role::state && entry.member->about.drives.empty() &&
         any_within(std::get<Value>(*entry.saved), [](const Value& value) {
           return value.is<Map>() && value.as<Map>().contains("last_epoch") &&
                  value.as<Map>().contains("base_lrs");
         });
}

bool is_kept_by_position(const Planned& entry, const std::set<std::string>& shapes) {
  const auto is_like_a_weight = [&](const Value& item) {
    return info_of(item) && shapes.contains(shape_text(info_of(item)->shape));
  };
  if (entry.member->about.role == Role::optimizer) {
    const NamedTensors params = entry.member->about.tensors();
    return std::ranges::count_if(params.items, [&](const NamedTensors::Item& param) {
             return is_positional_name(param.first) && is_like_a_weight(param.second);
           }) > 1;
  }
  return entry.member->about.role == Role::state &&
         any_within(std::get<Value>(*entry.saved), [&](const Value& value) {
           const std::vector<Value>* const items = items_of(value);
           return is_python_optimizer(value) || (items != nullptr && items->size() > 1 &&
                                                 std::ranges::all_of(*items, is_like_a_weight));
         });
}

// A lazy module has no data until its first step, and a load gives it some.
bool has_no_data_yet(const Member& member) {
  const NamedTensors params = member.about.parameters();
  return std::ranges::any_of(params.items, [](const NamedTensors::Item& param) {
    return param.second.dim() == 1 && param.second.numel() == 0;
  });
}

}  // namespace

void require_schedulers(Load& load) {
  if (!load.run.is_whole || std::ranges::any_of(load.planned, holds_a_schedule)) return;
  for (const Planned& entry : load.planned) {
    const Description& about = entry.member->about;
    const auto drives_it = [&](const Member& other) {
      return std::ranges::count(other.about.drives, about.identity) > 0;
    };
    const OptionPolicy* const policy = entry.options->policies.find("lr");
    if (!about.is_driven || entry.options->allow_missing ||
        (policy != nullptr ? *policy : entry.options->default_policy) == OptionPolicy::keep_live ||
        std::ranges::any_of(load.run.members, drives_it))
      continue;
    load.add({.code = Code::missing,
              .message = "has a scheduler that is not in the checkpoint, so the schedule would "
                         "start again; add it, or keep lr live, or set allow_missing",
              .entry = entry.label});
  }
}

void require_same_positions(Load& load) {
  for (const Member* module : load.reordered) {
    std::set<std::string> shapes;
    const NamedTensors params = module->about.parameters();
    for (const auto& item : params.items) shapes.insert(shape_text(item.second.sizes()));
    for (const Planned& entry : load.planned) {
      if (!is_kept_by_position(entry, shapes)) continue;
      load.on_behalf_of(entry, [&] {
        load.refuse_change({.code = Code::wrong_groups,
                            .message = "keeps tensors by position, and " + module->name +
                                       " has its parameters in another order than in the file"});
      });
    }
  }
}

void check_without_file(Run run, LoadOptions options) {
  Collective collective(options.ranks, {"resume"});
  collective.guard([&] {
    std::erase_if(run.members, std::mem_fn(&Member::is_implicit));
    for (Member& member : run.members) {
      member.loads = member.loads && !has_no_data_yet(member);
      // Renames are for the names in a file.
      member.adjust = [adjust = member.adjust](LoadOptions& own) {
        if (adjust) adjust(own);
        own.renames.clear();
      };
    }
    run.front_end.warn = [](const std::string&) {};
    Run saving = run;
    std::erase_if(saving.members, [](const Member& member) { return !member.loads; });
    Document document = capture_all(saving, {});
    for (const auto& [name, entry] : document) {
      visit_tensors(entry, [&, &name = name](const Trail& trail, const Value& tensor) {
        if (!tensor.as<at::Tensor>().is_meta()) return;
        raise({.code = Code::unsupported,
               .path = trail.path(),
               .message = "is on the meta device, which holds no data",
               .entry = name});
      });
    }
    options.dry_run = true;
    options.ranks = nullptr;
    options.key.reset();
    options.skip.clear();
    load_document("", [&] { return std::move(document); }, run, Selection::all_entries, options);
    collective.agree();
  });
}

}  // namespace optstate::detail
