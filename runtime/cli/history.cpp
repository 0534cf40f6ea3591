#include "pipeline/analysis/history.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iostream>

#include "cli/commands.hpp"
#include "cli/json.hpp"
#include "state/failure.hpp"

namespace optstate::cli {
namespace {

using detail::counted;
using detail::Event;
using detail::History;
using detail::Series;

std::span<const Event> first_of(const std::vector<Event>& events, std::size_t most) {
  return std::span(events).first(std::min(most, events.size()));
}

std::string norm_cell(const Series& field, std::int64_t step) {
  const auto point =
      std::ranges::lower_bound(field.points, step, {}, [](const auto& each) { return each.first; });
  if (point == field.points.end() || point->first != step) return "-";
  const detail::Statistics& found = point->second;
  return (found.has_range() ? fmt::format("{:.4g}", found.norm()) : "-") +
         (found.non_finite > 0 ? " *" : "  ");
}

// In as many tables as it takes to fit a terminal.
void print_norms(const History& history) {
  constexpr std::size_t kLineWidth = 90;
  const auto width_of = [](const Series& field) {
    return std::max<std::size_t>(field.place.path().size(), 10) + 4;
  };
  std::cout << "\nThe norm of each field. A * marks one that has NaN or inf, which are left out.\n";
  for (std::span<const Series> rest = history.fields; !rest.empty();) {
    std::size_t count = 1;
    for (std::size_t width = width_of(rest[0]); count < rest.size(); ++count) {
      width += width_of(rest[count]);
      if (width > kLineWidth) break;
    }
    const auto print_line = [&](const auto& first, const auto& cell_of) {
      std::string line = fmt::format("{:>10}", first);
      for (const Series& field : rest.first(count))
        line += fmt::format("{:>{}}", cell_of(field), width_of(field));
      std::cout << line.erase(line.find_last_not_of(' ') + 1) << '\n';
    };
    std::cout << '\n';
    print_line("step", [](const Series& field) { return field.place.path() + "  "; });
    for (const std::int64_t step : history.steps)
      print_line(step, [&](const Series& field) { return norm_cell(field, step); });
    rest = rest.subspan(count);
  }
}

void print_jumps(const std::vector<Event>& jumps, std::size_t top) {
  if (jumps.empty()) return;
  std::cout << "\nThe largest jumps of a tensor's norm, from one checkpoint to the next:\n\n"
            << fmt::format("{:>10} {:>11} {:>11} {:>11}  tensor\n", "step", "factor", "from", "to");
  for (const Event& jump : first_of(jumps, top))
    std::cout << fmt::format("{:>10} {:>11.4g} {:>11.4g} {:>11.4g}  {}\n", jump.step(), jump.factor,
                             jump.from, jump.after().norm(), jump.series->place.path());
}

void print_first_bad(const History& history, std::size_t top) {
  const std::vector<Event> bad = history.first_bad();
  if (bad.empty()) {
    std::cout << "\nNo tensor gained a NaN or an inf.\n";
    return;
  }
  std::cout << "\nThe first NaN or inf is at step " << bad.front().step()
            << (bad.front().step() == history.steps.front() ? " or before" : "") << ", in "
            << counted(bad.size(), "tensor") << ":\n\n"
            << fmt::format("{:>10} {:>11}  tensor\n", "non-finite", "elements");
  for (const Event& event : first_of(bad, top))
    std::cout << fmt::format("{:>10} {:>11}  {}\n", event.after().non_finite,
                             event.after().elements, event.series->place.path());
  if (bad.size() > top) std::cout << fmt::format("{:24}and {} more\n", "", bad.size() - top);
}

Json row_of(const Series& series, std::size_t point) {
  const auto& [entry, name, field] = series.place;
  return with_statistics(
      {{"step", series.points[point].first}, {"entry", entry}, {"name", name}, {"field", field}},
      series.points[point].second);
}

// A run has many rows, so they go out one by one.
void write_rows(std::ostream& out, const char* key, const std::vector<Series>& all) {
  out << ",\n\"" << key << "\": [";
  const char* separator = "\n";
  for (const Series& series : all) {
    for (std::size_t point = 0; point < series.points.size(); ++point)
      out << std::exchange(separator, ",\n") << row_of(series, point).dump(-1, ' ', true);
  }
  out << "\n]";
}

void write_json(std::ostream& out, const History& history, std::size_t top) {
  Json bad = Json::array();
  for (const Event& event : history.first_bad()) bad.push_back(row_of(*event.series, event.point));
  const std::vector<Event> all_jumps = history.jumps();
  Json jumps = Json::array();
  for (const Event& jump : first_of(all_jumps, top)) {
    jumps.push_back(row_of(*jump.series, jump.point));
    jumps.back()["factor"] = jump.factor;
  }
  out << "{\n\"steps\": " << Json(history.steps) << ",\n\"notes\": " << text_of(history.notes)
      << ",\n\"first_bad\": " << text_of(bad) << ",\n\"jumps\": " << text_of(jumps);
  write_rows(out, "fields", history.fields);
  write_rows(out, "rows", history.tensors);
  out << "\n}\n";
}

}  // namespace

int history(const Arguments& arguments) {
  const History found = detail::history_of(
      arguments.input, {arguments.field, arguments.key, {.progress = progress_bar("reading")}});
  for (const std::string& note : found.notes) arguments.note(note);
  if (arguments.json) {
    write_json(std::cout, found, arguments.top);
  } else {
    std::cout << detail::escaped(arguments.input.text()) << ": "
              << counted(found.steps.size(), "checkpoint") << ", "
              << counted(found.tensors.size(), "tensor") << '\n';
    print_norms(found);
    print_jumps(found.jumps(), arguments.top);
    print_first_bad(found, arguments.top);
  }
  if (arguments.plot) {
    std::ostringstream json;
    write_json(json, found, arguments.top);
    std::cout.flush();
    arguments.plot(json.str());
  }
  return kFine;
}

}  // namespace optstate::cli
