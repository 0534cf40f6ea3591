#include "pipeline/analysis/history.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "formats/layouts/select.hpp"
#include "pipeline/rotation/record.hpp"
#include "pipeline/rotation/step_files.hpp"
#include "sharding/merge.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

class SeriesBuilder {
 public:
  explicit SeriesBuilder(std::vector<Series>& all) : all_(all) {}

  void add(std::int64_t step, const std::vector<Surveyed>& rows) {
    for (const Surveyed& row : rows) {
      const auto [position, is_new] = positions_.try_emplace(row.place, all_.size());
      if (is_new) all_.push_back({row.place});
      all_[position->second].points.emplace_back(step, row.statistics);
    }
  }

 private:
  std::vector<Series>& all_;
  std::map<TensorPlace, std::size_t> positions_;
};

std::vector<Surveyed> survey_of_checkpoint(const Location& path, const WorkOptions& work,
                                           const Wanted& wanted) {
  Opened opened = open_checkpoint(path);
  Problems apart;
  const Document document =
      opened.format == Format::sharded ? merge_sharded(opened, apart) : std::move(opened.document);
  Dict<StateTable> optimizers;
  for (const std::string& key : optimizer_keys(document))
    optimizers.insert(key, take_optimizer(select(document, key), nullptr));
  return survey(document, optimizers, work, wanted);
}

bool is_followed(const TensorPlace& place, bool is_floating) {
  const bool is_counter = place.field == "step" || place.field.ends_with(".step");
  return !is_counter && is_floating && place.entry != kGeneratorsEntry;
}

// Each checkpoint is taken to be as large as the one at hand.
WorkOptions work_on(const HistoryOptions& options, std::uint64_t earlier, std::uint64_t count) {
  WorkOptions work = options.work;
  if (work.progress)
    work.progress = [&options, earlier, count](std::uint64_t done, std::uint64_t total) {
      return options.work.progress((earlier * total) + done, count * total);
    };
  return work;
}

[[noreturn]] void refuse_empty_history(const History& history, const HistoryOptions& options,
                                       const std::set<std::string>& fields) {
  if (history.steps.empty()) fail(Code::damaged, c10::Join("\n", history.notes));
  if (fields.empty())
    fail(Code::missing, "it has no floating-point tensor",
         options.key.empty() ? "" : " at the key '" + options.key + "'",
         options.key.find('*') == std::string::npos ? "" : "; select a field by its own option");
  fail(Code::missing, "it has no field '", options.field, "'; it has ", c10::Join(", ", fields));
}

void note_other_runs(const StepFiles& files, History& history) {
  const Accounts record = read_record(files.directory()).value_or(DirectoryRecord()).accounts;
  std::string run;
  for (const std::int64_t step : history.steps) {
    const auto known = record.find(files.current(step));
    if (known == record.end() || known->second.run.empty()) continue;
    if (!run.empty() && known->second.run != run)
      history.notes.push_back(
          c10::str("step ", step, " was saved by another run than the checkpoint before it"));
    run = known->second.run;
  }
}

History read_history(const Location& directory, const HistoryOptions& options) {
  StepFiles files(directory);
  if (directory.file_size())
    fail(Code::usage, "it is one file; give its run's folder, or use `optstate inspect --stats`");
  if (!directory.is_directory()) fail(Code::io, "there is no such directory");
  const Listing listed = files.list();
  if (listed.complete.empty())
    fail(Code::missing,
         "it has no checkpoint named step-NUMBER.optstate; give a CheckpointDirectory's folder");
  std::set<std::string> fields;
  const Wanted wanted = [&](const TensorPlace& place, bool is_floating) {
    if (!is_followed(place, is_floating) || !starts_with_segments(place.path(), options.key))
      return false;
    fields.insert(place.field);
    return starts_with_segments(place.field, options.field);
  };
  History history;
  SeriesBuilder tensors(history.tensors);
  SeriesBuilder totals(history.fields);
  for (std::size_t i = 0; i < listed.complete.size(); ++i) {
    const std::int64_t step = listed.complete[i];
    try {
      const std::vector<Surveyed> rows = survey_of_checkpoint(
          files.place_of(step), work_on(options, i, listed.complete.size()), wanted);
      history.steps.push_back(step);
      tensors.add(step, rows);
      totals.add(step, totals_by_field(rows));
    } catch (const Error& error) {
      // A writer may be rotating the directory.
      const bool is_gone = std::ranges::count(files.list().complete, step) == 0;
      if (!is_gone && !is_damage(error)) throw;
      history.notes.push_back(c10::str(
          "step ", step,
          " is left out: ", is_gone ? "it was removed" : to_string(error.problems().front())));
    }
  }
  if (history.tensors.empty()) refuse_empty_history(history, options, fields);
  note_other_runs(files, history);
  if (!listed.set_aside.empty())
    history.notes.push_back("left out, since the run went back to an earlier step: " +
                            counted(listed.set_aside.size(), "checkpoint"));
  return history;
}

// Of the tensor's field, at the last checkpoint before `step`. Zero if there is none.
double field_norm_before(const History& history, const TensorPlace& place, std::int64_t step) {
  const auto field = std::ranges::find_if(history.fields, [&](const Series& each) {
    return each.place.entry == place.entry && each.place.field == place.field;
  });
  const auto later = std::ranges::lower_bound(field->points, step, {},
                                              [](const auto& point) { return point.first; });
  return later == field->points.begin() ? 0 : std::prev(later)->second.norm();
}

bool went_bad(const Series& series, std::size_t point) {
  const Statistics& now = series.points[point].second;
  if (point == 0 && series.place.field != kValueField) return now.non_finite > 0;
  if (point == 0)
    return now.nans > 0 || (now.elements > 1 && now.non_finite > now.negative_infinities);
  const Statistics& before = series.points[point - 1].second;
  return now.non_finite > before.non_finite || now.nans > before.nans;
}

}  // namespace

std::vector<Event> History::first_bad() const {
  std::vector<Event> events;
  for (const Series& series : tensors) {
    for (std::size_t point = 0; point < series.points.size(); ++point) {
      if (!went_bad(series, point)) continue;
      events.push_back({&series, point});
      break;
    }
  }
  if (events.empty()) return events;
  const std::int64_t first = std::ranges::min(events, {}, &Event::step).step();
  std::erase_if(events, [&](const Event& event) { return event.step() != first; });
  std::ranges::stable_sort(events, std::greater(), [](const Event& event) {
    return static_cast<double>(event.after().non_finite) /
           static_cast<double>(event.after().elements);
  });
  return events;
}

std::vector<Event> History::jumps() const {
  std::vector<Event> events;
  for (const Series& series : tensors) {
    Event largest{.series = &series, .point = 0, .factor = 1};
    for (std::size_t point = 0; point < series.points.size(); ++point) {
      Event event{&series, point, point == 0 ? 0 : series.points[point - 1].second.norm()};
      const double base =
          event.from > 0 ? event.from : field_norm_before(*this, series.place, event.step());
      event.factor = base > 0 ? event.after().norm() / base : 0;
      if (event.factor > largest.factor) largest = event;
    }
    if (largest.factor > 1) events.push_back(largest);
  }
  std::ranges::stable_sort(events, std::greater(), &Event::factor);
  return events;
}

History history_of(const Location& directory, const HistoryOptions& options) {
  History history;
  naming_action("cannot read the history of " + directory.text(),
                [&] { history = read_history(directory.absolute(), options); });
  return history;
}

}  // namespace optstate::detail
