#include "optstate/tree.hpp"

#include <algorithm>
#include <unordered_map>

#include "optstate/detail/convert.hpp"
#include "state/pieces.hpp"
#include "state/walk.hpp"

namespace optstate {
namespace {

using Visitor = std::function<void(const Path&, const Value&)>;

// As DCP decides it, but for empty maps and for tuples, which it loses or never enters.
bool is_entered(const Value& value, const TraverseOptions& options) {
  if (const auto* map = value.get_if<Map>()) {
    return !map->empty() && (!options.keep_plain_maps_whole || detail::holds_tensor(value));
  }
  return detail::items_of(value) != nullptr && detail::holds_tensor(value);
}

void traverse_children(const Value& value, Path& path, const Visitor& visit,
                       const TraverseOptions& options) {
  const auto descend = [&](Step step, const Value& child) {
    path.push_back(std::move(step));
    if ((options.stop && options.stop(path, child)) || !is_entered(child, options)) {
      visit(path, child);
    } else {
      traverse_children(child, path, visit, options);
    }
    path.pop_back();
  };
  if (const auto* map = value.get_if<Map>()) {
    for (const auto& [key, child] : *map) descend({key, Step::Into::map}, child);
  } else if (const auto* items = detail::items_of(value)) {
    const auto into = value.is<Tuple>() ? Step::Into::tuple : Step::Into::list;
    for (std::size_t i = 0; i < items->size(); ++i) descend({i, into}, (*items)[i]);
  } else {
    visit(path, value);
  }
}

const Value* child_of(const Value& parent, const Key& key) {
  if (const auto* map = parent.get_if<Map>()) return map->find(key);
  const std::vector<Value>* const items = detail::items_of(parent);
  if (items == nullptr || key.is_name() || key.index() < 0 || key.index() >= std::ssize(*items)) {
    return nullptr;
  }
  return &(*items)[static_cast<std::size_t>(key.index())];
}

// Adds `child` under the path's step at `depth`, which `parent` does not have yet.
void add_child(Value& parent, const Path& path, std::size_t depth, Value child) {
  const Step& step = path[depth];
  const auto refuse = [&](const std::string& why) {
    throw Error("cannot set " + to_string(path), {{.code = Code::usage, .message = why}});
  };
  Value created;
  if (step.into == Step::Into::map) created = Map();
  if (step.into == Step::Into::list) created = List();
  if (step.into == Step::Into::tuple) created = Tuple();
  Value& target = parent.is<None>() ? created : parent;
  if (auto* map = target.get_if<Map>()) {
    map->insert(step.key, std::move(child));
  } else if (detail::items_of(target) == nullptr || step.key.is_name()) {
    refuse(to_string(target) + " cannot hold " + to_string(step.key));
  } else if (auto& items = detail::to_items(target); step.key.index() == std::ssize(items)) {
    items.push_back(std::move(child));
  } else {
    refuse(c10::str("index ", step.key.index(), " is outside a list of length ", items.size()));
  }
  if (&target == &created) parent = std::move(created);
}

void format_children(const Value& value, const std::string& indent, std::string& text);

void format_node(const std::string& label, const Value& value, const std::string& indent,
                 std::string& text) {
  text += indent + label + ":";
  if (is_entered(value, {})) {
    text += "\n";
    format_children(value, indent + "  ", text);
  } else {
    text += " " + to_string(value) + "\n";
    const auto* const stored = value.get_if<detail::Stored>();
    if (stored == nullptr || !(*stored)->pieces || (*stored)->pieces->size() < 2) return;
    for (const detail::Piece& piece : *(*stored)->pieces)
      text += indent + "  shard " + box_text(piece.box) + "\n";
  }
}

void format_children(const Value& value, const std::string& indent, std::string& text) {
  if (const auto* map = value.get_if<Map>()) {
    for (const auto& [key, child] : *map) format_node(to_string(key), child, indent, text);
  } else if (const auto* items = detail::items_of(value)) {
    for (std::size_t i = 0; i < items->size(); ++i) {
      format_node(c10::str("[", i, "]"), (*items)[i], indent, text);
    }
  }
}

}  // namespace

void traverse(const Value& root, const Visitor& visit, const TraverseOptions& options) {
  Path path;
  traverse_children(root, path, visit, options);
}

const Value* get(const Value& root, const Path& path) {
  const Value* value = &root;
  for (const Step& step : path) {
    if (value != nullptr) value = child_of(*value, step.key);
  }
  return value;
}

void set(Value& root, const Path& path, Value value) {
  if (path.empty())
    throw Error("cannot set", {{.code = Code::usage, .message = "the path is empty"}});
  Value* parent = &root;
  std::size_t depth = 0;
  for (; depth < path.size(); ++depth) {
    const Value* const child = child_of(*parent, path[depth].key);
    if (child == nullptr) break;
    parent = const_cast<Value*>(child);
  }
  if (depth == path.size()) {
    *parent = std::move(value);
    return;
  }
  // The new branch is built apart and attached last, so a refusal changes nothing.
  for (std::size_t inner = path.size() - 1; inner > depth; --inner) {
    Value holder;
    add_child(holder, path, inner, std::move(value));
    value = std::move(holder);
  }
  add_child(*parent, path, depth, std::move(value));
}

Value map_tensors(const Value& root, const std::function<at::Tensor(const at::Tensor&)>& function) {
  std::unordered_map<const c10::TensorImpl*, at::Tensor> results;
  Value copy = root;
  detail::replace_tensors(copy, [&](const Value& value) {
    const auto& tensor = value.as<at::Tensor>();
    const auto [result, is_new] = results.try_emplace(tensor.unsafeGetTensorImpl());
    if (is_new) result->second = function(tensor);
    return result->second;
  });
  return copy;
}

std::string format_tree(const Value& root) {
  if (!is_entered(root, {})) return to_string(root) + "\n";
  std::string text;
  format_children(root, "", text);
  return text;
}

std::string format_tree(const StateDict& state) {
  std::string text;
  for (std::size_t i = 0; i < state.groups.size(); ++i) {
    text += c10::str("param_groups[", i, "]:\n");
    const std::vector<std::string>& names = state.groups[i].params;
    format_node("params", List(names.begin(), names.end()), "  ", text);
    format_children(state.groups[i].options, "  ", text);
  }
  if (!state.global.empty()) format_node("global", state.global, "", text);
  for (const auto& [name, param] : state.params) {
    text += detail::escaped(name) + (param.state.empty() ? ": no state\n" : ":\n");
    format_children(param.state, "  ", text);
  }
  return text;
}

}  // namespace optstate
