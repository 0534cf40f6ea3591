#include <algorithm>
#include <cmath>
#include <iostream>

#include "cli/input.hpp"
#include "cli/stats_tables.hpp"
#include "optstate/tree.hpp"
#include "schema/embedded.hpp"
#include "state/pieces.hpp"
#include "state/size_text.hpp"
#include "state/walk.hpp"

namespace optstate::cli {
namespace {

using detail::counted;

struct Sizes {
  std::size_t tensors = 0;
  std::uint64_t bytes = 0;

  void add(const Value& tensor) {
    const detail::TensorInfo info = *detail::info_of(tensor);
    if (info.sparse) {
      add(detail::sparse_parts(tensor).indices);
      add(detail::sparse_parts(tensor).values);
      return;
    }
    ++tensors;
    bytes += info.bytes();
  }
};

template <class T>
Sizes sizes_of(const T& holder) {
  Sizes sizes;
  detail::visit_tensors(holder,
                        [&](const detail::Trail&, const Value& tensor) { sizes.add(tensor); });
  return sizes;
}

struct Steps {
  std::size_t with_state = 0;
  std::optional<std::pair<std::int64_t, std::int64_t>> range;
};

Steps steps_of(const detail::StateTable& state) {
  Steps steps;
  for (std::size_t row = 0; row < state.size(); ++row) {
    steps.with_state += state.cells(row).has_state() ? 1 : 0;
    const Value* const saved = state.cells(row).find("step");
    const Value number = saved != nullptr ? detail::number_of(*saved) : Value();
    if (number.is<None>() || number.is<bool>() || !(std::abs(detail::to_real(number)) < 0x1p63))
      continue;
    const auto step = number.is<double>() ? static_cast<std::int64_t>(number.as<double>())
                                          : number.as<std::int64_t>();
    const auto [lowest, highest] = steps.range.value_or(std::pair(step, step));
    steps.range = {std::min(lowest, step), std::max(highest, step)};
  }
  return steps;
}

Json json_of(const Value& value);

Json json_of(const Map& map) {
  // Appended directly: the keys are already distinct, and ordered_json's look-up is linear.
  Json::object_t out;
  for (const auto& [key, item] : map)
    out.Container::emplace_back(detail::key_text(key), json_of(item));
  return out;
}

Json json_of(const Value& value) {
  if (const auto info = detail::info_of(value)) {
    Json out = {{"dtype", detail::dtype_name(info->dtype)}, {"shape", info->shape.vec()}};
    if (info->sparse) out["sparse"] = true;
    if (const auto* stored = value.get_if<detail::Stored>(); stored && (*stored)->pieces) {
      for (const auto& [box, open] : *(*stored)->pieces)
        out["shards"].push_back({{"offsets", at::IntArrayRef(box.offsets).vec()},
                                 {"sizes", at::IntArrayRef(box.sizes).vec()}});
    }
    if (const Value number = detail::number_of(value); !number.is<None>())
      out["value"] = json_of(number);
    return out;
  }
  if (const auto* items = detail::items_of(value)) {
    Json out = Json::array();
    for (const Value& item : *items) out.push_back(json_of(item));
    return out;
  }
  if (const auto* map = value.get_if<Map>()) return json_of(*map);
  if (const auto* flag = value.get_if<bool>()) return *flag;
  if (const auto* number = value.get_if<std::int64_t>()) return *number;
  if (const auto* number = value.get_if<double>(); number != nullptr && std::isfinite(*number))
    return *number;
  if (const auto* text = value.get_if<std::string>()) return *text;
  return value.is<None>() ? Json() : Json(to_string(value));
}

Json json_of(const std::string& key, const detail::StateTable& table) {
  const Steps steps = steps_of(table);
  const StateDict state = state_dict_of(table);
  const std::optional<Schema> schema = detail::schema_for(table);
  Json declared;
  for (const auto& [name, text] :
       schema ? detail::declarations_of(detail::rules_of(*schema).spec) : Dict<std::string>())
    declared[name] = text;
  Json groups = Json::array();
  for (const ParamGroup& group : state.groups)
    groups.push_back({{"params", group.params}, {"options", json_of(group.options)}});
  Json::object_t params;
  for (const auto& [name, param] : state.params)
    params.Container::emplace_back(name, json_of(param.state));
  return {{"key", key},
          {"kind", state.kind.empty() ? Json() : Json(state.kind)},
          {"schema_version", state.version == 0 ? Json() : Json(state.version)},
          {"has_schema", schema.has_value()},
          {"schema", std::move(declared)},
          {"has_names", state.has_names},
          {"params_with_state", steps.with_state},
          {"steps",
           steps.range ? Json{{"min", steps.range->first}, {"max", steps.range->second}} : Json()},
          {"bytes", sizes_of(table).bytes},
          {"groups", std::move(groups)},
          {"global", json_of(state.global)},
          {"params", std::move(params)}};
}

void print_indented(const std::string& text) {
  for (std::size_t start = 0; start < text.size(); start = text.find('\n', start) + 1) {
    std::cout << "  " << text.substr(start, text.find('\n', start) + 1 - start);
  }
}

void print_optimizer(const std::string& key, const detail::StateTable& state) {
  const Steps steps = steps_of(state);
  const std::optional<Schema> schema = detail::schema_for(state);
  std::cout << '\n'
            << (key.empty() ? "optimizer" : detail::escaped(key)) << ": "
            << (state.kind.empty() ? "unknown kind" : detail::escaped(state.kind))
            << (schema ? "" : " (no schema, so its rules go unchecked)") << ", "
            << counted(state.groups.size(), "group") << ", " << counted(state.size(), "parameter")
            << (state.has_names ? "" : " with no names") << ", " << steps.with_state
            << " with state";
  if (steps.range) {
    const auto [lowest, highest] = *steps.range;
    std::cout << ", step " << lowest << (lowest == highest ? "" : c10::str(" to ", highest));
  }
  std::cout << ", " << detail::size_text(sizes_of(state).bytes) << '\n';
  if (schema && detail::rules_of(*schema).hooks.owner) {
    std::cout << "  schema, version " << schema->version() << ":\n";
    for (const auto& [name, text] : detail::declarations_of(detail::rules_of(*schema).spec))
      std::cout << "    " << detail::escaped(name) << ": " << detail::escaped(text) << '\n';
  }
  print_indented(format_tree(state_dict_of(state)));
}

// A part of an optimizer has its fields only in the whole file, so a key that can filters that.
std::vector<detail::Surveyed> survey_of(const detail::Document& selected,
                                        const Dict<detail::StateTable>& optimizers,
                                        const Arguments& arguments) {
  const detail::WorkOptions work{.progress = progress_bar("reading")};
  if (!arguments.key.empty() && optimizers.empty()) {
    const detail::Document whole = open_input(arguments.input, {}).document;
    const auto is_under_key = [&](const detail::TensorPlace& place, bool /*is_floating*/) {
      return detail::starts_with_segments(place.path(), arguments.key);
    };
    std::vector<detail::Surveyed> rows =
        survey(whole, optimizers_in(whole, {}), work, is_under_key);
    if (!rows.empty()) return rows;
  }
  return survey(selected, optimizers, work);
}

}  // namespace

std::uint64_t stored_size(const detail::Location& path) {
  if (const std::optional<std::uint64_t> size = path.file_size()) return *size;
  std::uint64_t total = 0;
  for (const std::string& name : path.list()) total += (path / name).file_size().value_or(0);
  return total;
}

int inspect(const Arguments& arguments) {
  if (is_run_directory(arguments.input)) {
    if (arguments.stats)
      detail::fail(Code::usage, "--stats takes one checkpoint; for a run, use `optstate history`");
    return inspect_run(arguments);
  }
  const detail::Opened opened = open_input(arguments.input, arguments);
  const detail::Document& document = opened.document;
  const std::string_view format = opened.format.name;
  const std::uint64_t file_bytes = stored_size(arguments.input);
  const Dict<detail::StateTable> optimizers = optimizers_in(document, arguments);
  const Sizes sizes = sizes_of(document);
  Map others;
  for (const auto& [name, entry] : document) {
    if (!optimizers.contains(name)) others.insert(name, std::get<Value>(entry));
  }
  const Value rest = others.contains(detail::kRootEntry) ? others.at(detail::kRootEntry) : others;
  const detail::Labels labels =
      opened.format.holds_labels ? detail::labels_of(arguments.input) : detail::Labels();
  const std::optional<double> score = labels.score;
  const std::vector<detail::Surveyed> surveyed = arguments.stats
                                                     ? survey_of(document, optimizers, arguments)
                                                     : std::vector<detail::Surveyed>();
  if (arguments.json) {
    Json found = Json::array();
    for (const auto& [key, state] : optimizers) found.push_back(json_of(key, state));
    Json out = {{"format", format},
                {"file_bytes", file_bytes},
                {"tensors", sizes.tensors},
                {"tensor_bytes", sizes.bytes},
                {"optimizers", std::move(found)},
                {"other", json_of(rest)}};
    if (labels.is_compressed) out["compressed"] = true;
    if (score) out["score"] = json_of(Value(*score));
    if (arguments.stats) out["stats"] = stats_as_json(surveyed);
    std::cout << text_of(out) << '\n';
    return kFine;
  }
  std::cout << detail::escaped(arguments.input.text()) << ": " << format << ", "
            << (labels.is_compressed ? "compressed to " : "") << detail::size_text(file_bytes)
            << ", " << counted(sizes.tensors, "tensor")
            << (score ? c10::str(", score ", *score) : "") << '\n';
  for (const auto& [key, state] : optimizers) print_optimizer(key, state);
  if (!others.empty()) std::cout << '\n' << format_tree(rest);
  if (arguments.stats) print_stats(surveyed);
  return kFine;
}

}  // namespace optstate::cli
