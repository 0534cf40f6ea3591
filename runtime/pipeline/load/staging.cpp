#include "pipeline/load/staging.hpp"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "expression/names.hpp"
#include "pipeline/attributes.hpp"
#include "pipeline/load/unmatched.hpp"
#include "state/walk.hpp"

namespace optstate::detail {

Renamer renamer_for(const Member& member, const Run& run, const LoadOptions& options) {
  Renamer renamer(options.renames);
  // With no module to compare with, a saved segment such as `module` may well be meant.
  renamer.see_through_wrappers(member.about.tensors, member.about.has_wrapped_names,
                               run.has_modules());
  return renamer;
}

Load::Load(const LoadOptions& load_options, const Run& whole, const Expected& expected)
    : options(load_options),
      run(whole),
      transfer(options.mode, options.verify_payload, {options.max_threads, options.progress},
               expected) {}

void Load::take_records(Entry& saved) {
  if (auto* const value = std::get_if<Value>(&saved))
    homes.merge(take_saved_devices(*value, run.members));
  const Description& about = current_->member->about;
  if (!keeps_views(about.role) || !views.take_from(saved) || about.role != Role::optimizer) return;
  // A flat buffer belongs to no one parameter, but its views do.
  const NamedTensors params = about.tensors();
  visit_tensors(saved, [&](const Trail&, const Value& tensor) {
    if (!params.items.empty() && views.has(tensor))
      homes.emplace(tensor.as<Stored>().get(), params.items.front().second.device());
  });
}

Value Load::dealt(List all_saved) {
  for (Value& saved : all_saved) {
    Entry entry = std::move(saved);
    take_records(entry);
    saved = std::get<Value>(std::move(entry));
  }
  read_now(LoadMode::direct, [&](const TensorReplacer& read) {
    for (Value& saved : all_saved) replace_tensors(saved, read);
  });
  return std::get<Deal>(options.on_other_ranks)(all_saved);
}

void Load::plan(Pairing& pairing) {
  const Member& member = *pairing.member;
  const ViewDetails& details = pairing.details;
  Entry& saved = pairing.saved;
  if (details.use == ViewDetails::Use::leave_out) {
    for (const std::string& text : details.notes) note({.message = text, .entry = pairing.label});
    return;
  }
  Planned& entry =
      planned.emplace_back(Planned{pairing.label, &member, &saved, &pairing.options, &details});
  on_behalf_of(entry, [&] {
    hear({.notes = details.notes, .warnings = details.warnings, .unexpected = details.unexpected});
    if (details.use == ViewDetails::Use::deal) saved = dealt(std::get<Value>(saved).as<List>());
    if (auto* table = std::get_if<StateTable>(&saved); table && member.about.schema == nullptr)
      saved = state_of_container(std::move(*table));
    take_records(saved);
    entry.attributes = take_attributes(saved, *this);
    if (member.about.is_per_process) check_origin(*this);
    run.keeping_generators(member, [&] { member.participant->plan(saved, *this); });
    require_same_classes(entry.attributes, member, *this);
  });
}

void Load::on_behalf_of(const Planned& entry, const std::function<void()>& step) {
  current_ = &entry;
  const auto leave = c10::make_scope_exit([&, of_call = std::exchange(options, *entry.options)] {
    current_ = nullptr;
    options = of_call;
  });
  attempt({}, step);
  hear_remarks();
}

void Load::hear_remarks() { hear(current_->member->participant->take_remarks()); }

void Load::hear(Participant::Remarks remarks) {
  for (const std::string& warning : remarks.warnings) warn(warning);
  for (const std::string& text : remarks.notes) note({.message = text, .entry = label()});
  add(std::move(remarks.problems));
  for (Problem& change : remarks.changes) refuse_change(std::move(change));
  report_unmatched(remarks.missing, remarks.unexpected, {}, "the object", /*suggest=*/false, *this);
}

const std::string& Load::label() const {
  static const std::string kNone;
  return current_ != nullptr ? current_->label : kNone;
}

void Load::add(Problem problem) {
  if (problem.entry.empty()) problem.entry = label();
  problems_.push_back(std::move(problem));
}

void Load::add(Problems problems) {
  for (Problem& problem : problems) add(std::move(problem));
}

void Load::note(const Problem& finding) {
  const std::string text =
      finding.entry.empty() ? labelled(to_string(finding)) : to_string(finding);
  // An entry that is applied twice says the same twice.
  if (finding.entry.empty() || std::ranges::count(report.notes, text) == 0)
    report.notes.push_back(text);
}

void Load::refuse_change(Problem change) {
  const std::string own_name = to_string(change.path);
  const std::string name = labelled(own_name);
  if (is_among(name, options.allow_changes) || is_among(own_name, options.allow_changes) ||
      (change.code == Code::wrong_dtype && options.allow_casts))
    return note(change);
  add(std::move(change));
  if (hint.empty()) hint = "if that is meant, list \"" + name + "\" in the option allow_changes";
}

void Load::warn(const std::string& message) {
  if (std::ranges::count(warnings, std::pair(current_->member, message)) > 0) return;
  warnings.emplace_back(current_->member, message);
  note({.message = message, .entry = current_->member->is_implicit ? "the run" : label()});
}

void Load::add_under(const Trail& trail, const Error& error) {
  const Path prefix = trail.path();
  for (Problem problem : error.problems()) {
    if (problem.code != Code::damaged)
      problem.path.insert(problem.path.begin(), prefix.begin(), prefix.end());
    add(std::move(problem));
  }
}

std::string Load::labelled(const std::string& name) const {
  if (label().empty()) return name;
  return name.empty() ? label() : label() + "/" + name;
}

void Load::record_renames(const std::vector<LoadReport::Renamed>& changes) {
  for (const auto& [from, to] : changes) report.renamed.push_back({labelled(from), labelled(to)});
}

const std::set<const void*>& Load::held() {
  if (held_) return *held_;
  held_.emplace();
  for (const Member& member : run.members) {
    const NamedTensors named = member.about.tensors();
    for (const auto& [name, tensor] : named.items) {
      held_->insert(tensor.unsafeGetTensorImpl());
      if (tensor.defined() && tensor.has_storage())
        held_->insert(tensor.storage().unsafeGetStorageImpl());
    }
  }
  return *held_;
}

at::Tensor Load::place(const Value& source, const Target& target, const Trail& trail) {
  at::Tensor tensor;
  if (!wants_data()) return tensor;
  attempt(trail, [&] {
    const bool stays =
        target.live.defined() && (target.keep_identity || options.mode == LoadMode::in_place);
    const at::Tensor part = stays ? at::Tensor() : views.part_of_live_base(source);
    if (part.defined() && part.device() == target.device) {
      tensor =
          transfer.place(source, {.device = target.device, .live = part, .keep_identity = true});
    } else if (!stays) {
      tensor = view_or_base(source, target);
    }
    if (!tensor.defined()) tensor = transfer.place(source, target);
  });
  return tensor;
}

// Undefined for any other tensor.
at::Tensor Load::view_or_base(const Value& source, const Target& target) {
  if (!views.has(source)) return {};
  const at::Tensor tensor = views.restored(source, [&](std::vector<Value>& family) {
    read_early(LoadMode::direct, [&](Transfer& early) {
      for (Value& member : family) member = early.place(member, {target.device});
    });
  });
  return tensor.device() == target.device ? tensor : at::Tensor();
}

void Load::check_values(RuledTensor ruled) {
  ruled.entry = label();
  if (wants_data()) transfer.check(std::move(ruled));
}

at::Device Load::home_of(const Value& source) const {
  const auto found = source.is<Stored>() ? homes.find(source.as<Stored>().get()) : homes.end();
  return found == homes.end() ? at::kCPU : found->second;
}

void Load::read_now(LoadMode mode, const std::function<void(const TensorReplacer&)>& walk) {
  read_early(mode, [&](Transfer& early) {
    walk([&](const Value& tensor) -> Value {
      if (!tensor.is<Stored>()) return tensor;
      const at::Tensor tied = view_or_base(tensor, {home_of(tensor)});
      return tied.defined() ? tied : early.place(tensor, {home_of(tensor)});
    });
  });
}

void Load::read_early(LoadMode mode, const std::function<void(Transfer&)>& place_all) {
  Transfer early(mode, options.verify_payload, {.max_threads = options.max_threads});
  place_all(early);
  require_intact(early.read());
  early_reads_verified = early_reads_verified && early.all_verified();
}

void Load::require_intact(const std::vector<Damage>& damage) const {
  if (damage.empty()) return;
  LabelledEntries sources;
  for (const Planned& entry : planned) sources.emplace_back(entry.label, entry.saved);
  throw Error("", name_damage(damage, sources));
}

void Load::require_no_problems() {
  const std::vector<std::string> known(known_options.begin(), known_options.end());
  Dict<OptionPolicy> policies = options.policies;
  for (const Planned& entry : planned) {
    for (const auto& [name, policy] : entry.options->policies) policies.insert(name, policy);
  }
  for (const auto& [name, policy] : policies) {
    if (known.empty() || known_options.contains(name)) continue;
    const std::string_view closest = expression::closest_name(name, known);
    add({.code = Code::usage,
         .message = c10::str("there is a policy for '", name, "', but no such option",
                             closest.empty() ? "" : c10::str(" (there is '", closest, "')"))});
  }
  if (problems_.empty()) return;
  if (hint.empty()) hint = rename_hint(name_matches, options, report, run.front_end.language);
  if (hint.empty()) hint = c10::Join("\n", cures);
  for (const auto& [label, text] : schema_differences) {
    if (std::ranges::count(problems_, label, &Problem::entry) > 0)
      hint += (hint.empty() ? "" : "\n") + text;
  }
  throw_problems();
}

void Load::throw_problems() {
  if (!problems_.empty()) throw Error("", std::exchange(problems_, {}), hint);
}

}  // namespace optstate::detail
