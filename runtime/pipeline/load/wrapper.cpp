#include "pipeline/load/wrapper.hpp"

#include <algorithm>

#include "formats/layouts/wrapper_layout.hpp"
#include "schema/identity.hpp"
#include "schema/wrapping.hpp"

namespace optstate::detail {

void stage_wrapper(StateTable& saved, const Schema& wrapper, const Schema& inner, Load& load,
                   const StageTable& stage_inner, const StageTable& stage_own) {
  require_identity(saved, wrapper);
  // `saved` stays whole, so that damage can be named.
  StateTable own = saved;
  StateTable inside = split_off_inner(own, wrapper, &inner);
  const std::size_t earlier_problems = load.problem_count();
  stage_inner(inside);
  if (load.problem_count() > earlier_problems) return;

  for (StateTable::Group& group : own.groups)
    group.options = declared_among(group.options, rules_of(wrapper).group);
  LoadReport& report = load.report;
  const LoadReport before = report;
  stage_own(own);
  report.loaded = before.loaded;
  report.missing = before.missing;
  report.unexpected = before.unexpected;
  report.renamed = before.renamed;
  const auto is_repeat = [&](const LoadReport::Changed& change) {
    return std::ranges::count(before.changed, change.option, &LoadReport::Changed::option) > 0;
  };
  report.changed.erase(std::remove_if(report.changed.begin() + std::ssize(before.changed),
                                      report.changed.end(), is_repeat),
                       report.changed.end());
}

}  // namespace optstate::detail
