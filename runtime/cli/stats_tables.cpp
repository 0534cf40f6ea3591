#include "cli/stats_tables.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iostream>
#include <map>

namespace optstate::cli {
namespace {

using detail::Statistics;
using detail::Surveyed;

struct Ranked {
  const Surveyed* row;
  std::optional<double> over_median{};
};

double root_mean_square(const Statistics& found) {
  const auto finite = static_cast<double>(found.elements - found.non_finite);
  return found.has_range() ? found.norm() / std::sqrt(finite) : 0;
}

// Counters and random states would stand out among weights, and say nothing.
std::vector<Ranked> standing_out_first(const std::vector<Surveyed>& rows) {
  std::map<std::pair<std::string, std::string>, std::vector<double>> by_field;
  const auto is_ranked = [](const Surveyed& row) {
    return row.is_floating && root_mean_square(row.statistics) > 0;
  };
  for (const Surveyed& row : rows) {
    if (is_ranked(row))
      by_field[{row.place.entry, row.place.field}].push_back(root_mean_square(row.statistics));
  }
  for (auto& field : by_field) std::ranges::sort(field.second);
  std::vector<Ranked> ranked;
  for (const Surveyed& row : rows) {
    ranked.push_back({&row});
    if (!is_ranked(row)) continue;
    const std::vector<double>& all = by_field.at({row.place.entry, row.place.field});
    ranked.back().over_median = root_mean_square(row.statistics) / all[(all.size() - 1) / 2];
  }
  std::ranges::stable_sort(ranked, std::greater(), [](const Ranked& each) {
    return std::pair(each.row->statistics.non_finite, each.over_median);
  });
  return ranked;
}

void print_table(const char* title, const std::vector<Ranked>& rows, bool has_ranks) {
  const auto line = [&](const auto& name, const auto& elements, const auto& non_finite,
                        const std::array<std::string, 4>& cells) {
    std::cout << fmt::format("{:>11} {:>10} {:>10} {:>10} {:>10} {:>9}  {}\n", elements, non_finite,
                             cells[0], cells[1], cells[2], has_ranks ? cells[3] : "", name);
  };
  std::cout << '\n';
  line(title, "elements", "non-finite", {"min", "max", "norm", "x median"});
  for (const auto& [row, over_median] : rows) {
    const Statistics& found = row->statistics;
    const auto text = [&](double number, bool is_known) {
      return is_known ? fmt::format("{:.4g}", number) : "-";
    };
    line(row->place.path(), found.elements, found.non_finite,
         {text(found.min, found.has_range()), text(found.max, found.has_range()),
          text(found.norm(), found.has_range()),
          text(over_median.value_or(0), over_median.has_value())});
  }
}

Json table_as_json(const std::vector<Ranked>& rows) {
  Json out = Json::array();
  for (const Ranked& each : rows)
    out.push_back(with_statistics({{"name", each.row->place.path()}}, each.row->statistics));
  return out;
}

}  // namespace

void print_stats(const std::vector<Surveyed>& tensors) {
  print_table("tensor", standing_out_first(tensors), /*has_ranks=*/true);
  print_table("field", standing_out_first(totals_by_field(tensors)), /*has_ranks=*/false);
}

Json stats_as_json(const std::vector<Surveyed>& tensors) {
  return {{"fields", table_as_json(standing_out_first(totals_by_field(tensors)))},
          {"tensors", table_as_json(standing_out_first(tensors))}};
}

}  // namespace optstate::cli
