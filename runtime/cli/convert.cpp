#include <algorithm>
#include <iostream>

#include "cli/input.hpp"
#include "cli/names_file.hpp"
#include "cli/signals.hpp"
#include "formats/layouts/select.hpp"
#include "formats/registry.hpp"
#include "state/failure.hpp"
#include "state/renaming.hpp"
#include "state/tensor_info.hpp"
#include "state/walk.hpp"

namespace optstate::cli {
namespace {

using detail::Document;

bool is_module(const Value& value) {
  const Map* const map = value.get_if<Map>();
  return map != nullptr && std::ranges::any_of(*map, [](const auto& item) {
           return detail::info_of(item.second).has_value();
         });
}

// Names and a kind belong to one optimizer. One that lies deep inside an entry is taken out.
Document with_addressable_optimizer(Document document, const Arguments& arguments) {
  const std::vector<std::string> keys = detail::optimizer_keys(document);
  const bool wants_one = !arguments.names_file.empty() || !arguments.kind.empty();
  const auto is_entry = [&](const std::string& key) {
    return document.contains(key) && std::holds_alternative<detail::StateTable>(document.at(key));
  };
  if (wants_one ? keys.size() == 1 && is_entry(keys[0])
                : arguments.renames.empty() || std::ranges::all_of(keys, is_entry))
    return document;
  Document lone;
  lone.insert(detail::kRootEntry,
              detail::take_optimizer(std::move(document), named_schema(arguments)));
  arguments.note("only the optimizer at " + detail::escaped(keys.front()) + " is converted");
  return lone;
}

void require_one_set_of_names(const detail::StateTable& state) {
  if (!detail::optimizer_keys({{detail::kRootEntry, Value(state.global)}}).empty())
    detail::fail(Code::usage,
                 "it has another optimizer inside, whose names would stay as they are; give the "
                 "wrapper's schema with --schema or --optimizer");
}

void name_parameters(detail::StateTable& state, const std::filesystem::path& names_file) {
  if (state.has_names)
    detail::fail(Code::usage, "it already has parameter names; change them with --rename");
  try {
    detail::assign_names(state, read_names(names_file));
  } catch (const Error& error) {
    detail::fail(error.code(), "with ", names_file.string(), ": ", error.what());
  }
}

}  // namespace

int convert(const Arguments& arguments) {
  const detail::Location target = arguments.second.absolute();
  Document document = with_addressable_optimizer(
      open_input(arguments.input, arguments, Unmerged::refuse).document, arguments);
  if (!arguments.schemas.empty()) optimizers_in(document, arguments);  // Each must be used.
  detail::Findings findings;
  Problems& problems = findings.problems;
  std::size_t renamed = 0;
  for (auto& [name, entry] : document) {
    auto* const state = std::get_if<detail::StateTable>(&entry);
    if (state == nullptr) {
      auto& value = std::get<Value>(entry);
      if (is_module(value))
        renamed +=
            detail::apply_renames(value.as<Map>(), detail::Renamer(arguments.renames), problems)
                .size();
      continue;
    }
    if (!arguments.names_file.empty() || !arguments.renames.empty())
      require_one_set_of_names(*state);
    if (!arguments.names_file.empty()) name_parameters(*state, arguments.names_file);
    if (state->has_names)
      renamed += detail::apply_renames(*state, detail::Renamer(arguments.renames), problems).size();
    settle_kind(*state, arguments);
    if (!check_rules(name, *state, findings)) {
      std::cerr << "note: "
                << (state->kind.empty() ? "the optimizer's kind is unknown (see --optimizer)"
                                        : "there is no schema for " + detail::escaped(state->kind))
                << ", so its rules went unchecked\n";
    }
  }
  if (!arguments.renames.empty() && renamed == 0 && problems.empty()) {
    problems.push_back({.code = Code::usage, .message = kUnusedRename});
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  verify_tensors(document, progress_bar("verifying"), findings.ruled);
  fetch_remote_unless_row_major(document);
  const detail::Format format = detail::format_for(target.path(), arguments.format).value();
  if (format.is_directory() && target.is_directory() && format.has_index(target))
    detail::fail(Code::io, "it already holds a DCP checkpoint; remove that first");
  try {
    const detail::Write write = detail::writer_for(format, target, std::move(document),
                                                   {.is_compressed = arguments.compress});
    tidying_up_on_signal([&] { write({.progress = progress_bar("writing")}); });
  } catch (const Error& error) {
    if (error.code() != Code::unsupported || error.problems().front().path.empty()) throw;
    throw Error("", error.problems(), "convert another part of it alone, with --key");
  }
  return kFine;
}

}  // namespace optstate::cli
