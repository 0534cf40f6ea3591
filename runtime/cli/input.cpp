#include "cli/input.hpp"

#include <algorithm>
#include <iostream>

#include "device/transfer.hpp"
#include "formats/layouts/select.hpp"
#include "formats/layouts/wrapper_layout.hpp"
#include "schema/embedded.hpp"
#include "schema/identity.hpp"
#include "schema/validate.hpp"
#include "sharding/merge.hpp"
#include "state/walk.hpp"

namespace optstate::cli {
namespace {

using detail::Document;

Document read_merged(const detail::Opened& opened, const Arguments& arguments, Unmerged unmerged) {
  Problems apart;
  const bool unites = unmerged == Unmerged::first_rank;
  Document document =
      detail::merge_sharded(opened, apart, unites ? detail::Copies::united : detail::Copies::apart);
  detail::keep_those_under(arguments.key, apart);
  if (unmerged != Unmerged::keep_apart) detail::require_merged(apart);
  for (const Problem& problem : apart)
    arguments.note((unites ? "taken from the first rank: " : "kept apart: ") + to_string(problem));
  return document;
}

}  // namespace

void Arguments::note(const std::string& text) const {
  if (noted.insert(text).second) std::cerr << "note: " << text << '\n';
}

detail::Opened open_input(const detail::Location& path, const Arguments& arguments,
                          Unmerged unmerged) {
  detail::Opened opened = detail::open_checkpoint(path);
  Document& document = opened.document;
  if (opened.format == detail::Format::sharded) document = read_merged(opened, arguments, unmerged);
  document = detail::select(std::move(document), arguments.key);
  if (detail::optimizer_keys(document) == std::vector<std::string>{""}) {
    detail::Entry lone =
        detail::take_optimizer(std::exchange(document, {}), named_schema(arguments));
    document.insert(detail::kRootEntry, std::move(lone));
  }
  for (auto& [name, entry] : document)
    detail::join_wrapper(entry, [&](const std::string& kind) {
      const auto given = std::ranges::find(arguments.schemas, kind, &Schema::kind);
      if (given != arguments.schemas.end()) return &*given;
      return kind.empty() ? named_schema(arguments) : find_schema(kind);
    });
  return opened;
}

const Schema* named_schema(const Arguments& arguments) {
  for (const Schema& schema : arguments.schemas) {
    if (arguments.kind.empty() ? arguments.schemas.size() == 1 : schema.kind() == arguments.kind)
      return &schema;
  }
  return find_schema(arguments.kind);
}

void settle_kind(detail::StateTable& state, const Arguments& arguments) {
  // A class that Python saved with no schema has its qualified name for a kind.
  const bool is_unclaimed =
      state.kind.empty() || (state.schema.empty() && state.kind.find('.') != std::string::npos);
  for (const Schema& schema : arguments.schemas) {
    if (state.kind != schema.kind() && !(is_unclaimed && &schema == named_schema(arguments)))
      continue;
    if (state.kind != schema.kind()) state.version = 0;
    state.kind = schema.kind();
    const std::string differences = detail::schema_differences(state, schema);
    if (!differences.empty()) arguments.note(differences);
    detail::require_identity(state, schema);
    state.version = schema.version();
    state.schema = detail::rules_of(schema).encoded;
    return;
  }
  if (!state.kind.empty() && !arguments.kind.empty() && state.kind != arguments.kind) {
    detail::raise(
        detail::mismatch(Code::wrong_optimizer, {}, "holds state of", state.kind, arguments.kind));
  }
  if (const Schema* named = find_schema(arguments.kind)) detail::require_identity(state, *named);
  if (state.kind.empty())
    state.kind = arguments.kind.empty() ? detail::infer_kind(state) : arguments.kind;
}

Dict<detail::StateTable> optimizers_in(const Document& document, const Arguments& arguments) {
  Dict<detail::StateTable> optimizers;
  for (const std::string& key : detail::optimizer_keys(document)) {
    detail::StateTable state =
        detail::take_optimizer(detail::select(document, key), named_schema(arguments));
    settle_kind(state, arguments);
    optimizers.insert(key, std::move(state));
  }
  for (const Schema& schema : arguments.schemas) {
    std::vector<std::string> kinds;
    for (const auto& entry : optimizers) kinds.push_back(entry.second.kind);
    if (std::ranges::count(kinds, schema.kind()) == 0)
      detail::fail(Code::wrong_optimizer, "--schema is for ", schema.kind(), ", and it holds ",
                   kinds.empty() ? "no optimizer" : c10::Join(", ", kinds));
  }
  return optimizers;
}

std::optional<Schema> check_rules(const std::string& key, const detail::StateTable& state,
                                  detail::Findings& findings) {
  std::optional<Schema> schema = detail::schema_for(state);
  if (!schema) return schema;
  detail::collect_problems(key, findings.problems, [&] {
    detail::require_identity(state, *schema);
    detail::Findings found =
        detail::validate_table(state, *schema, {.allow_pending = state.version > 0});
    for (detail::RuledTensor& ruled : found.ruled)
      findings.ruled.emplace_back(std::move(ruled)).entry = key;
    if (!found.problems.empty()) throw Error("", std::move(found.problems));
  });
  return schema;
}

void verify_tensors(const Document& document, const Progress& progress, const Ruled& ruled) {
  detail::Transfer transfer(LoadMode::direct, /*verify=*/true, {.progress = progress});
  detail::visit_tensors(document, [&](const detail::Trail&, const Value& tensor) {
    if (const auto* stored = tensor.get_if<detail::Stored>()) transfer.verify(*stored);
  });
  finish_reading(transfer, document, ruled);
}

void fetch_remote_unless_row_major(Document& document) {
  detail::Transfer transfer(LoadMode::direct, /*verify=*/true, {});
  Document fetched = document;
  detail::replace_tensors(fetched, [&](const Value& tensor) -> Value {
    const detail::TensorInfo info = *detail::info_of(tensor);
    const bool streams = !detail::is_remote(tensor) || info.sparse ||
                         detail::is_row_major(info.shape, detail::strides_of(tensor));
    return streams ? tensor : transfer.place(tensor, {});
  });
  finish_reading(transfer, document);
  document = std::move(fetched);
}

}  // namespace optstate::cli
