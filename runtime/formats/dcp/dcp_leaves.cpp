#include "formats/dcp/dcp_leaves.hpp"

#include <algorithm>

#include "formats/dcp/dcp.hpp"
#include "formats/layouts/python_layout.hpp"
#include "state/tensor_info.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// DCP reads a whole chunk to use any part of it.
constexpr std::int64_t kDcpChunkBytes = std::int64_t{64} << 20U;

// As get_optimizer_state_dict() has it: names stand where state_dict() has ids.
Value by_names(const StateTable& state) {
  Value envelope = to_python(state);
  if (!state.has_names || state.groups.empty()) return envelope;
  Dict<std::string, Key> names;
  for (Value& group : envelope.as<Map>().at("param_groups").as<List>()) {
    Map& options = group.as<Map>();
    const List& ids = options.at("params").as<List>();
    const Value listed = options.at("param_names");
    for (std::size_t i = 0; i < ids.size(); ++i)
      names.insert(ids[i].as<std::int64_t>(), listed.as<List>()[i].as<std::string>());
    options["params"] = listed;
  }
  Map states;
  for (auto& [id, fields] : envelope.as<Map>().at("state").as<Map>())
    states.insert(names.contains(id) ? Key(names.at(id)) : id, std::move(fields));
  envelope.as<Map>()["state"] = std::move(states);
  return envelope;
}

// DCP enters every dict, no tuple, and a list that holds a dict or a tensor.
bool is_split_list(const Value& value) {
  return value.is<List>() && std::ranges::any_of(value.as<List>(), [](const Value& item) {
           return dcp_dict(item) != nullptr || info_of(item) || is_split_list(item);
         });
}

void walk_from(const Value& value, Tuple& path, const std::string& key, const DcpVisitor& visit) {
  if (path.size() > kLongestDcpPath)
    raise({.code = Code::limit,
           .path = {key},
           .message = c10::str("nests more than ", kMaxDepth, " deep")});
  const auto descend = [&](const Value& child, const Value& step, const std::string& text) {
    path.push_back(step);
    walk_from(child, path, path.size() == 1 ? text : key + "." + text, visit);
    path.pop_back();
  };
  if (is_split_list(value)) {
    const List& items = value.as<List>();
    for (std::size_t i = 0; i < items.size(); ++i) descend(items[i], i, std::to_string(i));
    return;
  }
  visit(value, path, key);
  const Map* const dict = dcp_dict(value);
  if (dict == nullptr) return;
  for (const auto& [name, child] : *dict) descend(child, key_text(name), key_text(name));
}

}  // namespace

Value dcp_root(const Document& document) {
  Document plain;
  for (const auto& [name, entry] : document) {
    const auto* const state = std::get_if<StateTable>(&entry);
    plain.insert(name, state != nullptr ? Entry(by_names(*state)) : entry);
  }
  return root_of(plain);
}

const Map* dcp_dict(const Value& value) {
  const auto* const object = value.get_if<Object>();
  const bool is_counter = object != nullptr && object->module == "collections" &&
                          object->name == "Counter" && object->arguments.size() == 1;
  return (is_counter ? object->arguments.front() : value).get_if<Map>();
}

void walk_dcp(const Value& root, const DcpVisitor& visit) {
  Tuple path;
  walk_from(root, path, "", visit);
}

std::vector<Box> dcp_chunks(const Value& leaf) {
  const std::optional<TensorInfo> info = info_of(leaf);
  if (!info || info->shape.empty()) return {Box()};
  const std::int64_t rows = info->shape[0];
  const auto bytes = static_cast<std::int64_t>(info->bytes());
  const std::int64_t step = std::max<std::int64_t>(rows / (1 + (bytes / kDcpChunkBytes)), 1);
  std::vector<Box> boxes;
  for (std::int64_t row = 0; row < rows || boxes.empty(); row += step) {
    Box& box = boxes.emplace_back(Box::whole(info->shape));
    box.offsets[0] = row;
    box.sizes[0] = std::min(step, rows - row);
  }
  return boxes;
}

}  // namespace optstate::detail
