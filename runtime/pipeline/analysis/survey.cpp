#include "pipeline/analysis/survey.hpp"

#include <map>
#include <mutex>
#include <set>

#include "device/damage.hpp"
#include "pipeline/analysis/numbers.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

std::string dotted(const std::string& start, const std::string& rest) {
  const bool needs_dot = !start.empty() && !rest.empty() && !rest.starts_with('[');
  return start + (needs_dot ? "." : "") + rest;
}

class Survey {
 public:
  Survey(const WorkOptions& work, const Wanted& wanted)
      : transfer_(LoadMode::direct, /*verify=*/true, work), wanted_(wanted) {}

  void add_optimizer(const std::string& key, const StateTable& state) {
    visit_tensors(state, [&](const Trail& trail, const Value& tensor) {
      const Path path = trail.path();
      const std::string first = key_text(path.front().key);
      if (state.find(first) == kNoRow || path.size() == 1)
        return add({escaped(key), to_string(path), kValueField}, tensor);
      add({escaped(key), escaped(first), to_string(Path(path.begin() + 1, path.end()))}, tensor);
    });
  }
  void end_optimizers() { optimizers_tensors_ = distinct_.all().size(); }

  // An optimizer that lies inside the entry has been added already.
  void add_entry(const std::string& name, const Value& entry) {
    visit_tensors(entry, {}, [&](const Trail& trail, const Value& tensor) {
      add({escaped(name), to_string(trail.path()), kValueField}, tensor);
    });
  }

  std::vector<Surveyed> finish(const Document& document) {
    finish_reading(transfer_, document);
    for (std::size_t i = 0; i < rows_.size(); ++i) rows_[i].statistics = *totals_of_rows_[i];
    return std::move(rows_);
  }

 private:
  void add(TensorPlace place, const Value& tensor) {
    const Value values = info_of(tensor)->sparse ? sparse_parts(tensor).values : tensor;
    const at::ScalarType dtype = info_of(values)->dtype;
    const std::size_t number = distinct_.add(values).first;
    if (!is_numeric(dtype) || number < optimizers_tensors_) return;
    const bool is_floating = !c10::isIntegralType(dtype, /*includeBool=*/true);
    if (wanted_ && !wanted_(place, is_floating)) return;
    const auto [total, is_new] = totals_.try_emplace(number);
    const bool is_tied = !seen_[{place.entry, place.field}].insert(number).second;
    rows_.push_back({std::move(place), {}, is_tied, is_floating});
    totals_of_rows_.push_back(&total->second);
    if (!is_new) return;
    transfer_.inspect(values, [this, &sum = total->second](const at::Tensor& part) {
      const Statistics found = statistics_of(part);
      const std::scoped_lock lock(mutex_);
      sum.add(found);
    });
  }

  Transfer transfer_;
  const Wanted& wanted_;
  DistinctTensors distinct_;
  std::size_t optimizers_tensors_ = 0;
  std::mutex mutex_;
  std::map<std::size_t, Statistics> totals_;
  std::map<std::pair<std::string, std::string>, std::set<std::size_t>> seen_;
  std::vector<Surveyed> rows_;
  std::vector<const Statistics*> totals_of_rows_;
};

}  // namespace

bool starts_with_segments(const std::string& path, const std::string& start) {
  if (start.empty() || start.ends_with('.')) return path.starts_with(start);
  return path == start || path.starts_with(start + ".") || path.starts_with(start + "[");
}

std::string TensorPlace::path() const {
  return dotted(dotted(entry, name), field == kValueField ? "" : field);
}

std::vector<Surveyed> survey(const Document& document, const Dict<StateTable>& optimizers,
                             const WorkOptions& work, const Wanted& wanted) {
  Survey all(work, wanted);
  for (const auto& [key, state] : optimizers) all.add_optimizer(key, state);
  all.end_optimizers();
  for (const auto& [name, entry] : document) {
    if (const auto* value = std::get_if<Value>(&entry)) all.add_entry(name, *value);
  }
  return all.finish(document);
}

std::vector<Surveyed> totals_by_field(const std::vector<Surveyed>& tensors) {
  std::vector<Surveyed> totals;
  std::map<TensorPlace, std::size_t> positions;
  for (const auto& [place, statistics, is_tied, is_floating] : tensors) {
    const bool is_whole_entry = place.field == kValueField && !place.entry.empty();
    const TensorPlace all{place.entry, is_whole_entry ? "" : "*", place.field};
    const auto [position, is_new] = positions.emplace(all, totals.size());
    if (is_new) totals.push_back({all, {}});
    Surveyed& total = totals[position->second];
    if (is_floating && !total.is_floating) total = {all, {}, false, true};
    if (!is_tied && is_floating == total.is_floating) total.statistics.add(statistics);
  }
  return totals;
}

}  // namespace optstate::detail
