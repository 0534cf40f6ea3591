#include "pipeline/load/optimizer.hpp"

#include "pipeline/load/match.hpp"
#include "pipeline/load/merge_options.hpp"
#include "pipeline/load/overlapping_state.hpp"
#include "pipeline/load/place_tensors.hpp"
#include "schema/embedded.hpp"
#include "schema/identity.hpp"
#include "schema/initial.hpp"
#include "schema/validate.hpp"
#include "schema/wire.hpp"
#include "state/renaming.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

void replace_in_record(Record& record, const TensorReplacer& replace) {
  for (std::size_t slot = 0; slot < record.size(); ++slot) {
    if (record[slot]) replace_tensors(*record[slot], replace);
  }
  replace_tensors(record.extra, replace);
}

void move_global_out_of_groups(StateTable& saved, const SchemaRules& rules, Load& load) {
  Findings findings;
  Map global = global_of(saved, rules, findings);
  for (const auto& entry : global) {
    if (saved.global.contains(entry.first)) continue;
    for (StateTable::Group& group : saved.groups) group.options.erase(entry.first);
  }
  saved.global = std::move(global);
  load.add(std::move(findings.problems));
  for (const Problem& note : findings.notes) load.note(note);
}

// A parameter is checked, placed and handed on before the next is looked at, so that its state is
// never held in a second form.
class Stager {
 public:
  Stager(const StateTable& saved, const LiveOptimizer& live, OptimizerReceiver& receiver,
         Load& load)
      : saved_(saved),
        live_(live),
        receiver_(receiver),
        load_(load),
        rules_(live.rules()),
        validator_(*live.schema, saved.global,
                   saved.groups.empty() ? nullptr : &saved.groups.front().options,
                   {.allow_casts = load.options.allow_casts,
                    .allow_pending = live.creates_missing_fields,
                    .notes_defaults = true,
                    .drops_deprecated = true,
                    .read = load.options.dry_run ? nullptr : &read_},
                   findings_),
        old_(rules_.state.blank()) {}

  void run() {
    const std::vector<std::size_t> rows = match_params(saved_, live_, load_);
    report_findings();
    check_groups(match_groups(saved_, live_, rows, load_));
    check_global_under_new_options();
    hand_on_options(rows);
    validator_.cases.totals = live_.totals();
    load_.report.loaded.reserve(load_.report.loaded.size() + rows.size());
    for (std::size_t i = 0; i < rows.size(); ++i) stage_param(i, rows[i]);
    if (load_.wants_data() && !for_predicate_.empty()) check_predicate();
  }

 private:
  void report_findings() {
    if (!findings_.problems.empty()) load_.add(std::exchange(findings_.problems, {}));
    for (const Problem& note : findings_.notes) load_.note(note);
    findings_.notes.clear();
    for (RuledTensor& ruled : findings_.ruled) load_.check_values(std::move(ruled));
    findings_.ruled.clear();
  }

  // Rules apply to the options that will be in force, so a saved value that is not taken may be
  // bad.
  void check_groups(const std::vector<std::vector<std::size_t>>& sources) {
    std::vector<std::optional<Record>> records(saved_.groups.size());
    for (std::size_t group = 0; group < sources.size(); ++group) {
      const Record& own = live_.groups[group].options;
      std::vector<const Record*> saved;
      for (const std::size_t source : sources[group]) {
        std::optional<Record>& record = records[source];
        if (!record) {
          record = validator_.options(saved_.groups[source].options, group, {.types_only = true});
          refuse_defaults(rules_, saved_.groups[source].options, own, *record,
                          Trail("param_groups") / group, load_);
        }
        // An option of the wrong type is reported once, and then gives way to the live one.
        for (std::size_t i = 0; i < record->in_doubt.size() && !findings_.problems.empty(); ++i)
          (*record)[record->in_doubt[i]] = own[record->in_doubt[i]];
        saved.push_back(&*record);
      }
      report_findings();
      validator_.add_group(
          to_wire(rules_.group,
                  merge_options(rules_.group, own, saved, Trail("param_groups") / group, load_)));
      report_findings();
    }
  }

  // A policy may have kept a live option that optimizer-wide state depends on.
  void check_global_under_new_options() {
    if (rules_.global.fields.empty() || live_.groups.empty() || load_.problem_count() > 0) return;
    const Map options = to_wire(rules_.group, Record(validator_.cases.group(0)));
    Findings findings;
    const Validator again(*live_.schema, saved_.global, &options,
                          {.allow_casts = load_.options.allow_casts}, findings);
    load_.add(std::move(findings.problems));
  }

  Record lent(const Record& live, const TableRules& table) const {
    return live_.lends_tensors ? live : table.blank();
  }

  bool is_fused_or_capturable(const Record& options) const {
    const Map wire = to_wire(rules_.group, Record(options));
    return std::ranges::any_of(std::array{"fused", "capturable"}, [&](const char* flag) {
      return wire.contains(flag) && wire.at(flag) == Value(true);
    });
  }

  void hand_on_options(const std::vector<std::size_t>& rows) {
    const std::vector<std::size_t> saved_groups = saved_.first_groups();
    const Trail groups("param_groups");
    for (std::size_t group = 0; group < live_.groups.size(); ++group) {
      const std::vector<std::size_t>& members = live_.groups[group].members;
      const std::size_t row = members.empty() ? kNoRow : rows[members.front()];
      const bool has_source = row != kNoRow && saved_groups[row] < saved_.groups.size();
      Record options = validator_.cases.group(group);
      holds_scalars_.push_back(live_.follows_kernel_options && is_fused_or_capturable(options));
      place_tensors(rules_.group, options, lent(live_.groups[group].options, rules_.group), {},
                    groups / group, load_);
      load_.attempt(groups / group, [&] {
        receiver_.take_group(group, options,
                             has_source ? &saved_.groups[saved_groups[row]].options : nullptr);
      });
    }
    Record global = validator_.cases.global();
    place_tensors(rules_.global, global, lent(live_.global, rules_.global), {}, Trail("global"),
                  load_);
    if (load_.wants_data()) load_.attempt(Trail("global"), [&] { receiver_.take_global(global); });
  }

  void stage_param(std::size_t i, std::size_t row) {
    const LiveOptimizer::Param& param = live_.params[i];
    prefetch(ahead_of(param, live_.params).tensor);
    const std::string& name = param.names.front();
    const Trail trail(name);
    const Validator::Param checked{name, i, param.group, info_of(param.tensor), &param.tensor};
    old_.clear();
    live_.read_state(param.tensor, i, old_);
    if (row == kNoRow) {
      if (load_.options.allow_missing) check_kept_state(checked);
      return;
    }
    saved_.prefetch_after(row);
    const std::size_t earlier_problems = load_.problem_count();
    const std::optional<Map> overlapping =
        load_.resizes.are_possible() ? fitted_state(param, row) : std::nullopt;
    const Cells cells = overlapping ? Cells(*overlapping) : saved_.cells(row);
    Record& state = validator_.state(checked, cells);
    report_findings();
    if (!cells.has_state() && rules_.spec.eager) {
      const Question question{&validator_.cases.of(param.group, checked.info, &name)};
      load_.attempt(trail, [&] {
        if (copies_param(rules_.state))
          fail(Code::missing,
               "has no state in the file, and a new one would copy the weights from before the "
               "load");
        complete(rules_.state, state, question, param.tensor, /*is_new=*/true);
      });
    } else if (!cells.has_state() && !old_.empty()) {
      load_.note({.path = {name}, .message = "its state is cleared, since the file has none"});
    }
    if (load_.problem_count() == earlier_problems)
      check_param_itself(
          overlapping ? StateTable::Layout{.dtype = saved_.layout(row).dtype} : saved_.layout(row),
          param.tensor, name);
    if (rules_.hooks.is_stand_in && !overlapping && !saved_.layout(row).shape)
      check_unruled_shapes(cells, param.tensor, trail);
    if (load_.options.require_same_fields) check_same_fields(state, trail);
    load_.report.loaded.push_back(load_.labelled(name));
    if (!load_.wants_data()) return;

    if (rules_.hooks.predicate != nullptr) for_predicate_.emplace_back(i, state);
    const bool fills_itself =
        !live_.lends_tensors && !old_.empty() && fills_live_tensors(load_.options.mode);
    if (!live_.lends_tensors) old_.clear();
    place_tensors(rules_.state, state, old_,
                  {param.tensor, &saved_.layout(row), holds_scalars_[param.group], fills_itself},
                  trail, load_);
    if (load_.wants_data()) load_.attempt(trail, [&] { receiver_.take_state(i, state, cells); });
  }

  // Nothing where the saved state is to be checked as it is.
  std::optional<Map> fitted_state(const LiveOptimizer::Param& param, std::size_t row) {
    const OptionPolicy policy = load_.resizes.policy_for(param.tensor);
    const auto shape = saved_shape_of(saved_, row, rules_, param.tensor, load_);
    if (policy == OptionPolicy::require_equal || !shape ||
        at::IntArrayRef(*shape) == param.tensor.sizes())
      return std::nullopt;
    if (policy == OptionPolicy::take_saved) {
      load_.hint =
          "a parameter takes the saved shape only together with its weights; load its module in "
          "the same checkpoint";
      return std::nullopt;
    }
    Map state;
    load_.attempt({}, [&] {
      state = overlapping_state(saved_.state(row), *shape, param, *live_.schema, saved_.global,
                                to_wire(rules_.group, Record(validator_.cases.group(param.group))),
                                load_);
    });
    return state;
  }

  // State that stays must suit the options that arrive.
  void check_kept_state(const Validator::Param& param) {
    if (old_.empty()) return;
    Case* const pending = live_.creates_missing_fields
                              ? &validator_.cases.of(param.group, param.info, &param.name)
                              : nullptr;
    validator_.state(param, to_wire(rules_.state, old_, {.pending = pending}));
    report_findings();
  }

  // Catches what the state cannot show: there may be none yet, or only a factored form.
  void check_param_itself(const StateTable::Layout& saved, const at::Tensor& param,
                          const std::string& name) {
    if (saved.shape && param.sizes() != at::IntArrayRef(*saved.shape)) {
      if (saved.shape->size() == param.sizes().size()) load_.cures.insert(kShapeCure);
      load_.add(mismatch(Code::wrong_shape, {name}, "was saved with shape",
                         shape_text(*saved.shape), shape_text(param.sizes())));
    } else if (saved.dtype && *saved.dtype != param.scalar_type() && !load_.options.allow_casts) {
      load_.add(mismatch(Code::wrong_dtype, {name}, "was saved with dtype",
                         dtype_name(*saved.dtype), dtype_name(param.scalar_type())));
    }
  }

  // With no schema and no saved shape, state of another shape may be factored, or a mistake.
  void check_unruled_shapes(const Cells& cells, const at::Tensor& param, const Trail& trail) {
    for (std::size_t i = 0; i < cells.size() && !has_doubted_shapes_; ++i) {
      const std::optional<TensorInfo> info = info_of(cells.value(i));
      if (!info || info->numel() <= 1 || info->shape == param.sizes()) continue;
      has_doubted_shapes_ = true;
      load_.note({.path = (trail / cells.key(i)).path(),
                  .message = c10::str("has shape ", shape_text(info->shape), " and its parameter ",
                                      shape_text(param.sizes()),
                                      "; shapes went unchecked, since the optimizer has no schema "
                                      "and this format has no parameter shapes")});
    }
  }

  void check_same_fields(const Record& saved, const Trail& trail) {
    for (const FieldRules& field : rules_.state.fields) {
      const auto has_field = [&](const Record& record) {
        return record[field.slot] && !record[field.slot]->is<None>();
      };
      if (has_field(saved) == has_field(old_)) continue;
      load_.add({.code = has_field(saved) ? Code::unexpected : Code::missing,
                 .path = (trail / field.spec.name).path(),
                 .message = has_field(saved) ? "is in the file, but not in the optimizer"
                                             : "is not in the file"});
    }
  }

  // The predicate sees the data before anything is overwritten, whatever the mode.
  void check_predicate() {
    std::vector<Record> groups;
    load_.read_now(LoadMode::map, [&](const TensorReplacer& read) {
      for (std::size_t i = 0; i < live_.groups.size(); ++i)
        replace_in_record(groups.emplace_back(validator_.cases.group(i)), read);
      for (auto& [i, state] : for_predicate_) replace_in_record(state, read);
    });
    for (const auto& [i, state] : for_predicate_) {
      const LiveOptimizer::Param& param = live_.params[i];
      validator_.run_predicate(param.names.front(), param.tensor, groups[param.group], state,
                               findings_.problems);
    }
    report_findings();
  }

  const StateTable& saved_;
  const LiveOptimizer& live_;
  OptimizerReceiver& receiver_;
  Load& load_;
  const SchemaRules& rules_;
  Findings findings_;
  const TensorReplacer read_ = [this](Value tensor) {
    load_.read_now(LoadMode::direct, [&](const TensorReplacer& read) { tensor = read(tensor); });
    return tensor;
  };
  Validator validator_;
  bool has_doubted_shapes_ = false;
  std::vector<bool> holds_scalars_;  // By group.
  Record old_;                       // The live state of the parameter at hand.
  std::vector<std::pair<std::size_t, Record>> for_predicate_;
};

}  // namespace

void map_tensors_of(StateTable& saved, Load& load) {
  // `saved` stays whole until the read has passed, so that damage can be named.
  StateTable mapped = saved;
  load.read_now(LoadMode::map, [&](const TensorReplacer& read) { replace_tensors(mapped, read); });
  saved = std::move(mapped);
}

void stage_optimizer(StateTable& saved, const LiveOptimizer& live, OptimizerReceiver& receiver,
                     Load& load) {
  const Schema& schema = *live.schema;
  if (std::string text = schema_differences(saved, schema); !text.empty())
    load.schema_differences[load.current().label] = std::move(text);
  require_identity(saved, schema);
  if (needs_migration(saved, schema)) {
    load.note(
        {.message = c10::str("migrated from version ", saved.version, " to ", schema.version())});
    map_tensors_of(saved, load);
    migrate(saved, schema);
  }
  if (!saved.has_names) {
    std::vector<std::string> names;
    for (const LiveOptimizer::Param& param : live.params) names.push_back(param.names.front());
    name_by_options(saved, names, load.options);
  }
  Problems collisions;
  load.record_renames(apply_renames(saved, load.renamer(), collisions));
  if (!collisions.empty()) throw Error("", std::move(collisions));
  receiver.edit(saved);
  move_global_out_of_groups(saved, live.rules(), load);
  merge_settings(saved.global, live, load);
  if (!load.resizes.are_possible()) return Stager(saved, live, receiver, load).run();
  LiveOptimizer resized = live;
  for (LiveOptimizer::Param& param : resized.params)
    param.tensor = at::Tensor(load.resizes.future_of(param.tensor));
  resized.read_state = [&](const at::Tensor& /*param*/, std::size_t i, Record& out) {
    live.read_state(live.params[i].tensor, i, out);
  };
  Stager(saved, resized, receiver, load).run();
}

}  // namespace optstate::detail
