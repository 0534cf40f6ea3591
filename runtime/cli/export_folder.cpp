// convert --to huggingface

#include "cli/input.hpp"
#include "cli/signals.hpp"
#include "cli/weights.hpp"
#include "formats/layouts/python_layout.hpp"
#include "sharding/export.hpp"
#include "state/address_index.hpp"
#include "state/renaming.hpp"
#include "state/walk.hpp"

namespace optstate::cli {
namespace {

std::vector<detail::HeldWeight> with_ties(const Map& weights) {
  std::vector<detail::HeldWeight> held;
  detail::DistinctTensors distinct;
  std::vector<std::size_t> positions;
  for (const auto& [key, value] : weights) {
    std::size_t position = held.size();
    if (const auto info = detail::info_of(value); info && !info->sparse && info->numel() > 0) {
      const auto [number, is_new] = distinct.add(value);
      position = is_new ? positions.emplace_back(position) : positions[number];
    }
    if (position == held.size()) held.push_back({value, {}});
    held[position].about.global_names.push_back(detail::key_text(key));
  }
  return held;
}

std::string text_if_there(const detail::Location& file) {
  const std::shared_ptr<detail::Input> input = file.open_if_there();
  return input ? input->read_text(0, input->size()) : "";
}

}  // namespace

int export_folder(const Arguments& arguments) {
  const detail::Location target = arguments.second.absolute();
  const detail::Opened opened = open_input(arguments.input, arguments, Unmerged::first_rank);
  Map weights = weights_in(opened.document, arguments);
  Problems problems;
  if (detail::apply_renames(weights, detail::Renamer(arguments.renames), problems).empty() &&
      !arguments.renames.empty() && problems.empty())
    detail::fail(Code::usage, kUnusedRename);
  if (!problems.empty()) throw Error("", std::move(problems));
  detail::Document document{{detail::kRootEntry, Value(weights)}};
  verify_tensors(document, progress_bar("verifying"), {});
  fetch_remote_unless_row_major(document);

  detail::ExportSettings settings{{.dtype = arguments.dtype, .progress = progress_bar("writing")}};
  if (arguments.max_shard_size) settings.max_shard_size = *arguments.max_shard_size;
  if (opened.format.set == &detail::kWeightsSet) {
    const detail::Location& source = opened.location;
    const detail::Location folder = source.is_directory() ? source : source.parent();
    settings.config = text_if_there(folder / detail::kModelConfig);
    settings.generation_config = text_if_there(folder / detail::kGenerationConfig);
  }
  const std::vector<detail::HeldWeight> held = with_ties(detail::root_of(document).as<Map>());
  detail::Collective alone(nullptr, {});
  tidying_up_on_signal([&] { detail::export_weights(target, held, settings, alone); });
  if (!(target / detail::kModelConfig).is_taken())
    arguments.note("from_pretrained() also needs the model's config.json in that folder");
  return kFine;
}

}  // namespace optstate::cli
