// inspect and verify for a CheckpointDirectory.
#include <algorithm>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/commands.hpp"
#include "formats/registry.hpp"
#include "pipeline/rotation/keeper.hpp"
#include "pipeline/rotation/step_names.hpp"
#include "state/failure.hpp"
#include "state/size_text.hpp"

namespace optstate::cli {
namespace {

struct StepRow {
  detail::Generation generation;
  detail::Account account;
  std::string health;
  std::string kept;
};

std::string reason_of(const detail::Account& account) {
  if (account.run.empty()) return "until removed";
  if (account.is_for_good) return "for good";
  return account.best_of > 0 ? "among the best" : "while recent";
}

std::vector<StepRow> rows_in(detail::Keeper& keeper) {
  keeper.open();
  const detail::Listing listed = keeper.files.list();
  const detail::Accounts record = keeper.record();
  std::set<detail::Generation> all(listed.set_aside.begin(), listed.set_aside.end());
  all.insert(listed.without_manifest.begin(), listed.without_manifest.end());
  for (const std::int64_t step : listed.complete) all.insert(current_in(listed, step));
  std::vector<StepRow> rows;
  for (const detail::Generation& each : all) {
    StepRow& row = rows.emplace_back(StepRow{each, keeper.account_of(each), "healthy", ""});
    if (row.account.run.empty()) row.health = "unknown";
    if (!row.account.is_healthy()) row.health = "not finite";
    try {
      detail::labels_of(keeper.files.place_of(each));
    } catch (const Error&) {
      row.health = record.contains(each) && !row.account.is_saved ? "unfinished" : "damaged";
    }
    row.kept =
        std::ranges::binary_search(listed.set_aside, each) ? "set aside" : reason_of(row.account);
  }
  return rows;
}

}  // namespace

bool is_run_directory(const detail::Location& path) {
  return path.is_directory() && std::ranges::any_of(path.list(), [](const std::string& name) {
           return detail::generation_named(name).has_value();
         });
}

int inspect_run(const Arguments& arguments) {
  detail::Keeper keeper(arguments.input, {.read_only = true});
  const std::vector<StepRow> rows = rows_in(keeper);
  nlohmann::ordered_json steps = nlohmann::ordered_json::array();
  std::ostringstream table;
  const auto add_line = [&](const auto& step, const auto& size, const auto& score,
                            const auto& health, const auto& kept, const auto& run) {
    table << std::right << std::setw(11) << step << std::setw(11) << size << std::setw(13) << score
          << "  " << std::left << std::setw(12) << health << std::setw(16) << kept << run << '\n';
  };
  add_line("step", "size", "score", "health", "kept", "run");
  for (const auto& [generation, account, health, kept] : rows) {
    const std::uint64_t bytes = stored_size(keeper.files.place_of(generation));
    add_line(generation.number == 1 ? c10::str(generation.step)
                                    : c10::str(generation.step, ".", generation.number),
             detail::size_text(bytes), account.score ? c10::str(*account.score) : "-", health, kept,
             account.run.empty() ? "unknown" : detail::escaped(account.run.substr(0, 8)));
    steps.push_back({{"step", generation.step},
                     {"name", name_of(generation)},
                     {"file_bytes", bytes},
                     {"score", nullptr},
                     {"health", health},
                     {"kept", kept},
                     {"run", account.run}});
    if (account.score) steps.back()["score"] = *account.score;
  }
  if (arguments.json) {
    std::cout << nlohmann::ordered_json{{"format", "directory"}, {"checkpoints", steps}}.dump(2)
              << '\n';
  } else {
    std::cout << detail::escaped(arguments.input.text()) << ": a run's directory, "
              << detail::counted(rows.size(), "checkpoint") << "\n\n"
              << table.str();
  }
  return kFine;
}

int verify_run(const Arguments& arguments) {
  detail::Keeper keeper(arguments.input, {.read_only = true});
  Problems problems;
  for (const StepRow& row : rows_in(keeper)) {
    if (row.health == "unfinished") continue;
    Arguments one = arguments;
    one.input = keeper.files.place_of(row.generation);
    detail::collect_problems(name_of(row.generation), problems, [&] {
      verify(one);
      if (!row.account.is_healthy())
        detail::fail(Code::bad_value, "its parameters or optimizer state are not finite");
    });
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  return kFine;
}

}  // namespace optstate::cli
