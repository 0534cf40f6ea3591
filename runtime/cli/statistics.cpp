#include "cli/statistics.hpp"

#include <cmath>
#include <deque>
#include <iomanip>
#include <iostream>
#include <mutex>
#include <set>

#include "cli/input.hpp"
#include "cli/slices.hpp"
#include "state/walk.hpp"

namespace optstate::cli {
namespace {

Statistics measure(const at::Tensor& part) {
  Statistics found{.elements = part.numel()};
  for_each_slice(detail::Box::whole(part.sizes()), [&](const detail::Box& box) {
    const at::Tensor wide = widened(detail::view_of(part, box));
    const at::Tensor real = (wide.is_complex() ? wide.abs() : wide).contiguous();
    // Clang and GCC mangle const_data_ptr<T> differently, so it may not link with libtorch 2.9.
    const auto* numbers = static_cast<const double*>(real.const_data_ptr());
    for (const double number : std::span(numbers, real.numel())) {
      if (!std::isfinite(number)) {
        ++found.non_finite;
        continue;
      }
      found.min = std::min(found.min, number);
      found.max = std::max(found.max, number);
      found.squares += static_cast<long double>(number) * number;
    }
  });
  return found;
}

std::string dotted(const std::string& start, const Path& path) {
  const std::string rest = to_string(path);
  const bool needs_dot = !start.empty() && !rest.empty() && !rest.starts_with('[');
  return detail::escaped(start) + (needs_dot ? "." : "") + rest;
}

class Survey {
 public:
  void add_optimizer(const std::string& key, const detail::StateTable& state) {
    detail::visit_tensors(state, [&](const detail::Trail& trail, const Value& tensor) {
      Path field = trail.path();
      if (state.find(detail::key_text(field.front().key)) != detail::kNoRow)
        field.front() = Step(Key("*"));
      add(dotted(key, trail.path()), dotted(key, field), tensor);
    });
  }
  void end_optimizers() { optimizers_tensors_ = measured_.size(); }

  // An optimizer that lies inside the entry has been added already.
  void add_entry(const std::string& name, const Value& entry) {
    detail::visit_tensors(entry, {}, [&](const detail::Trail& trail, const Value& tensor) {
      add(dotted(name, trail.path()), name.empty() ? "*" : detail::escaped(name), tensor);
    });
  }

  AllStatistics finish(const detail::Document& document) {
    finish_reading(transfer_, document);
    AllStatistics all;
    for (const auto& [name, numbers] : fields_) {
      Statistics& field = all.fields.emplace_back(Statistics{name});
      for (const std::size_t number : numbers) field.add(measured_[number]);
    }
    for (const auto& [name, number] : names_)
      all.tensors.emplace_back(Statistics{name}).add(measured_[number]);
    return all;
  }

 private:
  void add(const std::string& name, const std::string& field, const Value& tensor) {
    const bool is_sparse = detail::info_of(tensor)->sparse;
    const Value values = is_sparse ? detail::sparse_parts(tensor).values : tensor;
    if (!is_numeric(detail::info_of(values)->dtype)) return;
    const auto [number, is_new] = distinct_.add(values);
    if (number < optimizers_tensors_) return;
    names_.emplace_back(name, number);
    fields_[field].insert(number);  // A tied tensor counts once.
    if (!is_new) return;
    transfer_.inspect(values, [this, &total = measured_.emplace_back()](const at::Tensor& part) {
      const Statistics found = measure(part);
      const std::scoped_lock lock(mutex_);
      total.add(found);
    });
  }

  detail::Transfer transfer_{LoadMode::direct, true, {.progress = progress_bar("reading")}};
  detail::DistinctTensors distinct_;
  std::size_t optimizers_tensors_ = 0;
  std::mutex mutex_;
  std::deque<Statistics> measured_;
  std::vector<std::pair<std::string, std::size_t>> names_;
  Dict<std::set<std::size_t>> fields_;
};

void print_table(const char* title, const std::vector<Statistics>& rows) {
  const auto line = [](const auto& name, const auto&... cells) {
    ((std::cout << std::setw(13) << cells << ' '), ...) << ' ' << name << '\n';
  };
  std::cout << '\n';
  line(title, "elements", "non-finite", "min", "max", "norm");
  for (const Statistics& row : rows) {
    if (row.has_range()) {
      line(row.name, row.elements, row.non_finite, row.min, row.max, row.norm());
    } else {
      line(row.name, row.elements, row.non_finite, "-", "-", "-");
    }
  }
}

}  // namespace

double Statistics::norm() const { return static_cast<double>(std::sqrt(squares)); }

void Statistics::add(const Statistics& other) {
  elements += other.elements;
  non_finite += other.non_finite;
  min = std::min(min, other.min);
  max = std::max(max, other.max);
  squares += other.squares;
}

AllStatistics statistics_of(const detail::Document& document,
                            const Dict<detail::StateTable>& optimizers) {
  Survey survey;
  for (const auto& [key, state] : optimizers) survey.add_optimizer(key, state);
  survey.end_optimizers();
  for (const auto& [name, entry] : document) {
    if (const auto* value = std::get_if<Value>(&entry)) survey.add_entry(name, *value);
  }
  return survey.finish(document);
}

void print(const AllStatistics& statistics) {
  print_table("tensor", statistics.tensors);
  print_table("field", statistics.fields);
}

}  // namespace optstate::cli
