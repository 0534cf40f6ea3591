// The statistics of a run's tensors, from step to step.
#pragma once

#include "pipeline/analysis/survey.hpp"
#include "storage/location.hpp"

namespace optstate::detail {

struct HistoryOptions {
  /// Only this field, and only the tensors whose path starts with these whole segments.
  std::string field{};
  std::string key{};
  WorkOptions work{};
};

struct Series {
  TensorPlace place;
  /// In the order of the steps. A tensor may be absent at some.
  std::vector<std::pair<std::int64_t, Statistics>> points{};
};

/// Of one series, from the point before to this one.
struct Event {
  const Series* series;
  std::size_t point;
  /// For a jump: the norm before, and by how much it grew.
  double from = 0;
  double factor = 0;

  std::int64_t step() const { return series->points[point].first; }
  const Statistics& after() const { return series->points[point].second; }
};

/// Floating-point tensors alone, and neither step counts nor generators.
struct History {
  std::vector<std::int64_t> steps;
  std::vector<Series> tensors;
  /// Each over all the tensors of an entry's field.
  std::vector<Series> fields;
  /// Says which checkpoints were left out, and where another run took over.
  std::vector<std::string> notes;

  /// The tensors that gained a NaN or an infinity at the first step at which any did, worst first.
  /// In the first checkpoint, a mask's -inf does not count, nor a lone inf such as a best loss.
  std::vector<Event> first_bad() const;
  /// Each tensor's largest growth from one checkpoint to the next, largest first. One that was zero
  /// or absent is measured against the norm of its whole field.
  std::vector<Event> jumps() const;
};

/// Of a CheckpointDirectory. It takes no lock and changes nothing. Throws Error.
History history_of(const Location& directory, const HistoryOptions& options);

}  // namespace optstate::detail
