#include <iostream>

#include "cli/input.hpp"
#include "cli/slices.hpp"
#include "state/walk.hpp"

namespace optstate::cli {
namespace {

void check_finite(const std::string& entry, const detail::Trail& trail, const Value& tensor,
                  Problems& problems) {
  const Value values =
      detail::info_of(tensor)->sparse ? detail::sparse_parts(tensor).values : tensor;
  const detail::TensorInfo info = *detail::info_of(values);
  if (!is_numeric(info.dtype) || c10::isIntegralType(info.dtype, true)) return;
  std::int64_t nans = 0;
  std::int64_t infinities = 0;
  for_each_slice(detail::Box::whole(info.shape), [&](const detail::Box& box) {
    const at::Tensor wide = widened(slice_of(values, box));
    nans += wide.isnan().sum().item<std::int64_t>();
    infinities += wide.isinf().sum().item<std::int64_t>();
  });
  if (nans + infinities == 0) return;
  problems.push_back({.code = Code::bad_value,
                      .path = trail.path(),
                      .message = c10::str("has ", nans, " NaN and ", infinities, " inf among ",
                                          info.numel(), " elements"),
                      .entry = entry});
}

}  // namespace

int verify(const Arguments& arguments) {
  if (is_run_directory(arguments.input)) return verify_run(arguments);
  detail::Document document = open_input(arguments.input, arguments).document;
  detail::Findings findings;
  Problems& problems = findings.problems;
  std::string summary;
  for (const auto& [key, state] : optimizers_in(document, arguments)) {
    const std::optional<Schema> checked = check_rules(key, state, findings);
    const std::string kind = detail::escaped(state.kind);
    summary += "\n  " + (key.empty() ? "optimizer" : detail::escaped(key)) + ": ";
    if (checked) {
      const bool shapes_known = state.size() == 0 || state.layout(0).shape;
      summary += "follows the rules of " + kind +
                 (shapes_known ? "" : ", but the file has no parameter shapes to check against");
      const detail::SchemaRules& rules = detail::rules_of(*checked);
      if (rules.hooks.owner && arguments.schemas.empty())
        summary += ", as the file itself gives them";
      if (!rules.spec.predicate.empty())
        summary += "; its predicate " + detail::escaped(rules.spec.predicate) +
                   " is code, and was not run";
    } else {
      summary += (kind.empty() ? "its kind is unknown (see --optimizer)"
                               : "there is no schema for " + kind) +
                 ", so its rules went unchecked";
    }
  }
  bool has_checksums = false;
  bool is_intact = false;
  try {
    const Progress bar = progress_bar("verifying");
    has_checksums = arguments.finite ? map_tensors_in(document, bar, findings.ruled)
                                     : verify_tensors(document, bar, findings.ruled);
    is_intact = true;
  } catch (const Error& error) {
    problems.insert(problems.end(), error.problems().begin(), error.problems().end());
  }
  for (const auto& entry : document) {
    detail::visit_tensors(entry.second, [&](const detail::Trail& trail, const Value& tensor) {
      if (arguments.finite && is_intact) check_finite(entry.first, trail, tensor, problems);
    });
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  std::cout << arguments.input.text() << ": ok\n  "
            << (has_checksums ? "all checksums match"
                              : "the file has no checksums, so its tensors' bytes went unchecked")
            << (arguments.finite ? "\n  all tensors are finite" : "") << summary << '\n';
  return kFine;
}

}  // namespace optstate::cli
