#include "pipeline/load/entry_options.hpp"

#include "state/failure.hpp"
#include "state/limits.hpp"

namespace optstate::detail {

void require_entry_options(const LoadOptions& own) {
  if (own.mode != LoadMode::automatic || !own.verify_payload || own.dry_run ||
      own.max_threads != 0 || own.progress || own.ranks != nullptr || own.step ||
      own.storage != nullptr || !own.skip.empty())
    fail(Code::usage,
         "mode, verify_payload, dry_run, max_threads, progress, ranks, step, storage and skip "
         "concern a whole load, and no single entry");
  if (own.per && (own.per->rank < 0 || own.per->rank >= own.per->size || own.per->size > kMaxRanks))
    fail(Code::usage, "per has no rank ", own.per->rank, " among ", own.per->size);
  if (const auto* deal = std::get_if<Deal>(&own.on_other_ranks); deal != nullptr && !*deal)
    fail(Code::usage, "on_other_ranks is an empty function");
}

void apply_entry_options(const LoadOptions& own, LoadOptions& options) {
  for (const auto flag :
       {&LoadOptions::allow_missing, &LoadOptions::allow_unexpected, &LoadOptions::allow_regrouping,
        &LoadOptions::allow_casts, &LoadOptions::allow_first_rank_values,
        &LoadOptions::require_same_fields, &LoadOptions::by_position})
    options.*flag = options.*flag || own.*flag;
  for (const auto policy : {&LoadOptions::default_policy, &LoadOptions::default_shape_policy}) {
    if (own.*policy != LoadOptions().*policy) options.*policy = own.*policy;
  }
  for (const auto by_name : {&LoadOptions::policies, &LoadOptions::shape_policies}) {
    for (const auto& [name, policy] : own.*by_name) (options.*by_name)[name] = policy;
  }
  if (own.key) options.key = own.key;
  options.per = own.per;
  options.on_other_ranks = own.on_other_ranks;
  if (!own.names.empty()) options.names = own.names;
  options.renames.insert(options.renames.begin(), own.renames.begin(), own.renames.end());
  options.allow_changes.insert(options.allow_changes.end(), own.allow_changes.begin(),
                               own.allow_changes.end());
}

}  // namespace optstate::detail
