#include "pipeline/analysis/average.hpp"

#include "cli/input.hpp"
#include "cli/signals.hpp"
#include "cli/weights.hpp"
#include "pipeline/rotation/step_files.hpp"
#include "pipeline/rotation/step_names.hpp"
#include "state/failure.hpp"

namespace optstate::cli {
namespace {

// A pattern such as step-* also matches the checkpoints that their run has given up.
void refuse_if_set_aside(const detail::Location& path) {
  const auto generation = detail::generation_named(path.path().filename());
  if (!generation) return;
  const detail::Listing listed = detail::StepFiles(path.absolute().parent()).list();
  if (std::ranges::count(listed.set_aside, *generation) > 0)
    detail::fail(Code::usage, "its run went back to an earlier step, and set it aside; leave it ",
                 "out, or link it under another name");
}

}  // namespace

int average(const Arguments& arguments) {
  const detail::Location target = arguments.second.absolute();
  std::vector<detail::WeightsOf> inputs;
  for (const detail::Location& path : arguments.inputs) {
    detail::naming_action("cannot read " + path.text(), [&] {
      refuse_if_set_aside(path);
      const detail::Document document = open_input(path, arguments, Unmerged::first_rank).document;
      inputs.push_back({path.text(), weights_in(document, arguments)});
    });
  }
  std::vector<std::string> taken_from_last;
  detail::naming_action("cannot average into " + arguments.second.text(), [&] {
    for (const detail::Location& path : arguments.inputs) {
      if (path.absolute().identity() == target.identity())
        detail::fail(Code::usage,
                     "it is one of the inputs, which would be lost; write to another file");
    }
    const detail::Write write = detail::writer_for(
        detail::format_for(target.path()).value(), target,
        {{detail::kRootEntry, Value(detail::average_of(inputs, taken_from_last))}});
    tidying_up_on_signal([&] { write({.progress = progress_bar("averaging")}); });
  });
  if (!taken_from_last.empty())
    arguments.note("these have no mean, and are those of " +
                   detail::escaped(inputs.back().checkpoint + ": " +
                                   detail::last_ones_joined(taken_from_last)));
  return kFine;
}

}  // namespace optstate::cli
