#include <atomic>
#include <deque>
#include <iostream>

#include "cli/input.hpp"
#include "formats/dcp/dcp_ranks.hpp"
#include "pipeline/analysis/numbers.hpp"
#include "pipeline/analysis/statistics.hpp"
#include "sharding/merge.hpp"
#include "state/pieces.hpp"
#include "state/walk.hpp"

namespace optstate::cli {
namespace {

// Counts the elements that are not finite, in the pass that verifies them.
class FiniteCheck {
 public:
  void add(const std::string& entry, const detail::Trail& trail, const Value& tensor,
           detail::Transfer& transfer) {
    const Value values =
        detail::info_of(tensor)->sparse ? detail::sparse_parts(tensor).values : tensor;
    const detail::TensorInfo info = *detail::info_of(values);
    if (!detail::is_numeric(info.dtype) || c10::isIntegralType(info.dtype, true)) return;
    Count& count = counts_.emplace_back(entry, trail.path(), info.numel());
    transfer.inspect(values, [&count](const at::Tensor& part) {
      const detail::Statistics found = detail::statistics_of(part);
      count.nans += found.nans;
      count.infinities += found.non_finite - found.nans;
    });
  }

  void report(Problems& problems) const {
    for (const auto& [entry, path, elements, nans, infinities] : counts_) {
      if (nans + infinities == 0) continue;
      problems.push_back({.code = Code::bad_value,
                          .path = path,
                          .message = c10::str("has ", nans.load(), " NaN and ", infinities.load(),
                                              " inf among ", elements, " elements"),
                          .entry = entry});
    }
  }

 private:
  struct Count {
    std::string entry;
    Path path;
    std::int64_t elements;
    std::atomic<std::int64_t> nans = 0;
    std::atomic<std::int64_t> infinities = 0;
  };
  std::deque<Count> counts_;
};

// In a DCP directory that ranks wrote, a load also reads what they keep beside its items.
void verify_files_of_ranks(const detail::Opened& opened) {
  const std::optional<detail::Opened> sharded = detail::as_written_by_ranks(opened);
  if (!sharded) return;
  Problems apart;
  const detail::Document whole = detail::merge_sharded(*sharded, apart);
  detail::Transfer transfer(LoadMode::direct, /*verify=*/true, {});
  detail::visit_tensors(whole, [&](const detail::Trail&, const Value& tensor) {
    const auto& stored = tensor.as<detail::Stored>();
    for (const detail::Piece& piece : pieces_at(stored, detail::Box::whole(stored->shape))) {
      const detail::Stored part = piece.open();
      if (!part->payload || part->payload->dcp_item.size == 0) transfer.verify(part);
    }
  });
  finish_reading(transfer, whole);
}

}  // namespace

Verdict verdict_on(const Arguments& arguments) {
  const detail::Opened opened = open_input(arguments.input, arguments);
  const detail::Document& document = opened.document;
  if (arguments.key.empty()) verify_files_of_ranks(opened);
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
  detail::collect_problems("", problems, [&] {
    FiniteCheck finite;
    detail::Transfer transfer(LoadMode::direct, /*verify=*/true,
                              {.progress = progress_bar("verifying")});
    for (const auto& entry : document) {
      detail::visit_tensors(entry.second, [&](const detail::Trail& trail, const Value& tensor) {
        if (const auto* stored = tensor.get_if<detail::Stored>()) transfer.verify(*stored);
        if (arguments.finite) finite.add(entry.first, trail, tensor, transfer);
      });
    }
    has_checksums = finish_reading(transfer, document, findings.ruled);
    finite.report(problems);
  });
  if (!problems.empty()) throw Error("", std::move(problems));
  return {has_checksums, summary};
}

int verify(const Arguments& arguments) {
  if (is_run_directory(arguments.input)) return verify_run(arguments);
  const Verdict verdict = verdict_on(arguments);
  std::cout << detail::escaped(arguments.input.text()) << ": ok\n  "
            << (verdict.has_checksums
                    ? "all checksums match"
                    : "the file has no checksums, so its tensors' bytes went unchecked")
            << (arguments.finite ? "\n  all tensors are finite" : "") << verdict.optimizers << '\n';
  return kFine;
}

}  // namespace optstate::cli
