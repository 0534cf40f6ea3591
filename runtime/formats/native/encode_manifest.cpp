#include "formats/native/manifest.hpp"
#include "formats/native/value_encoder.hpp"
#include "state/limits.hpp"

namespace optstate::detail {
namespace {

struct OpenSection {
  std::size_t first_row;
  std::vector<std::vector<Cell>> columns;
};

Offsets<m::Details> encode_details(const StateTable& state, ValueEncoder& out) {
  std::vector<fb::Offset<m::Details>> all;
  for (const auto& [row, details] : state.details) {
    if (details.aliases.empty() && !details.subclass) continue;
    const auto aliases = out.builder.CreateVectorOfStrings(details.aliases);
    const auto subclass =
        details.subclass ? out.object(*details.subclass, Trail(state.name(row)), 0) : 0;
    all.push_back(
        m::CreateDetails(out.builder, static_cast<std::uint32_t>(row), aliases, subclass));
  }
  return out.builder.CreateVector(all);
}

// Row by row, so that a parameter's tensors lie together in the payload.
fb::Offset<m::Rows> encode_rows(const StateTable& state, ValueEncoder& out) {
  std::string names;
  std::vector<std::uint32_t> name_ends(state.size());
  std::vector<std::uint32_t> layouts(state.size());
  std::vector<std::uint32_t> section_of(state.size());
  std::vector<std::uint32_t> section_of_columns;
  std::vector<OpenSection> open;
  for (std::size_t row = 0; row < state.size(); ++row) {
    state.prefetch_after(row);
    names += state.name(row);
    out.require_room(names.size() + (12 * row));
    name_ends[row] = static_cast<std::uint32_t>(names.size());
    if (const auto param = state.layout(row).info())
      layouts[row] = 1 + out.layout(param->dtype, param->shape, state.layout(row).strides);
    const Cells cells = state.cells(row);
    if (cells.size() == 0) continue;
    section_of_columns.resize(
        std::max<std::size_t>(section_of_columns.size(), state.columns_of(row) + 1));
    std::uint32_t& section = section_of_columns[state.columns_of(row)];
    if (section == 0) {
      open.push_back({row, std::vector<std::vector<Cell>>(cells.size())});
      section = static_cast<std::uint32_t>(open.size());
      // Most optimizers have only one.
      for (std::vector<Cell>& column : open.back().columns)
        column.reserve(section == 1 ? state.size() - row : 0);
    }
    section_of[row] = section;
    const Trail trail(state.name(row));
    for (std::size_t i = 0; i < cells.size(); ++i)
      open[section - 1].columns[i].push_back(out.cell(cells.value(i), trail / cells.key(i), 1));
  }
  std::vector<fb::Offset<m::Section>> sections;
  for (const OpenSection& section : open) {
    std::vector<fb::Offset<m::Column>> columns;
    for (const std::vector<Cell>& cells : section.columns) columns.push_back(out.column(cells));
    const auto keys = out.keys(state.cells(section.first_row));
    sections.push_back(m::CreateSection(out.builder, keys, out.builder.CreateVector(columns)));
  }
  // Braces fix the order of evaluation, and so the bytes.
  const std::tuple parts{out.builder.CreateString(names),    out.builder.CreateVector(name_ends),
                         out.builder.CreateVector(layouts),  out.builder.CreateVector(section_of),
                         out.builder.CreateVector(sections), encode_details(state, out)};
  return std::apply([&](auto... part) { return m::CreateRows(out.builder, part...); }, parts);
}

fb::Offset<m::Optimizer> encode_optimizer(const StateTable& state, ValueEncoder& out) {
  const auto rows = encode_rows(state, out);
  std::vector<fb::Offset<m::Group>> groups;
  for (const StateTable::Group& group : state.groups) {
    const std::vector<std::uint32_t> members(group.rows.begin(), group.rows.end());
    const auto options = out.map(group.options, Trail("param_groups") / groups.size(), 0);
    groups.push_back(m::CreateGroup(out.builder, out.builder.CreateVector(members), options));
  }
  const auto global = out.map(state.global, Trail("global"), 0);
  const std::vector<std::uint8_t> schema(state.schema.begin(), state.schema.end());
  return m::CreateOptimizerDirect(out.builder, state.kind.c_str(), state.version, nullptr, &groups,
                                  global, state.has_membership, state.has_names, rows,
                                  schema.empty() ? nullptr : &schema);
}

}  // namespace

std::string encode_manifest(const Document& document, PayloadPlan& plan, Origins* origins) {
  constexpr std::size_t kUsualRowBytes = 128;
  std::size_t rows = 8;
  for (const auto& entry : document) {
    if (const auto* state = std::get_if<StateTable>(&entry.second)) rows += state->size();
  }
  ValueEncoder out(plan, std::min<std::size_t>(rows * kUsualRowBytes, kMaxManifestBytes), origins);
  std::vector<fb::Offset<m::Entry>> entries;
  for (const auto& [name, entry] : document) {
    const std::size_t earlier_problems = out.problems.size();
    const auto* const state = std::get_if<StateTable>(&entry);
    if (state != nullptr && state->size() > 0) plan.reserve(state->size() * state->cells(0).size());
    const auto optimizer = state ? encode_optimizer(*state, out) : 0;
    const auto value = state ? 0 : out.table(out.cell(std::get<Value>(entry), {}, 0));
    entries.push_back(
        m::CreateEntry(out.builder, out.builder.CreateString(name), optimizer, value));
    plan.end_chunk();
    for (std::size_t i = earlier_problems; i < out.problems.size() && document.size() > 1; ++i)
      out.problems[i].entry = name;
  }
  if (!out.problems.empty()) throw Error("", std::move(out.problems));
  out.builder.Finish(m::CreateManifestDirect(out.builder, &entries, &out.layouts));
  out.require_room(0);
  return {reinterpret_cast<const char*>(out.builder.GetBufferPointer()), out.builder.GetSize()};
}

FilePlan plan_file(const Document& document, const WatchedTensors& watched, Origins* origins) {
  PayloadPlan plan;
  std::string manifest = encode_manifest(document, plan, origins);
  HealthCheck health(plan.image(), watched);
  return {std::move(manifest), plan.take_image(), std::move(health)};
}

}  // namespace optstate::detail
