#include "sharding/tree_view.hpp"

#include <algorithm>

#include "sharding/leaves.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

bool mentions(const std::string& leaf, const std::string& name) {
  const auto is_edge = [&](std::size_t at) {
    return at >= leaf.size() || leaf[at] == '/' || leaf[at] == '.';
  };
  const std::size_t at = name.empty() ? std::string::npos : leaf.rfind(name);
  return at != std::string::npos && is_edge(at - 1) && is_edge(at + name.size());
}

}  // namespace

TreeView::TreeView(const SavedEntry& saved, Loader& loader, const Ranks* ranks, Models models,
                   bool is_part)
    : saved_(saved),
      loader_(loader),
      ranks_(ranks),
      get_models_(std::move(models)),
      is_by_name_(is_part) {
  for (const auto& [name, item] : saved.index().items) {
    for (auto end = name.find('/'); end != std::string::npos; end = name.find('/', end + 1))
      branches_.insert(name.substr(0, end));
  }
  find_leaves(loader.live(), "");
}

void TreeView::find_leaves(const Value& live, const std::string& name) {
  if (saved_.index().items.contains(name))
    live_.insert(name, {live, live_leaf(name, live, ranks_)});
  if (!branches_.contains(name)) return;
  for (const auto& [key, child] : children_of(live)) find_leaves(child, name_of_child(name, key));
}

std::vector<std::int64_t> TreeView::claims() const {
  std::vector<std::int64_t> numbers;
  for (const auto& [name, leaf] : live_)
    add_claim(numbers, saved_.index().items.position(name), leaf.tensor);
  return numbers;
}

bool TreeView::have_tensors_moved(const Dict<bool>& in_outline) const {
  return std::ranges::any_of(saved_.index().items, [&](const auto& named) {
    const auto& [name, item] = named;
    const Leaf* const live = live_.find(name);
    const bool* const was_tensor = in_outline.find(name);
    const bool has_come = live != nullptr && info_of(live->value) && was_tensor == nullptr;
    const bool has_gone =
        live == nullptr && was_tensor != nullptr && *was_tensor && !unclaimed_.contains(name);
    return !item.is_per_rank() && (has_come || has_gone);
  });
}

Value TreeView::take(const std::vector<std::int64_t>& unclaimed) {
  const IndexEntry& index = saved_.index();
  for (const std::int64_t item : unclaimed) unclaimed_.insert(index.items.begin()[item].first);
  const Value outline = saved_.outline(loader_.rank);
  Dict<bool> in_outline;
  filled(outline, [&](const std::string& name, bool is_tensor) {
    return in_outline.insert(name, is_tensor);
  });
  const bool is_own = !index.rest->is_per_rank() ||
                      (loader_.other_ranks.empty() && saved_.part_of(*index.rest, loader_.rank));
  is_by_name_ = is_by_name_ || !is_own || have_tensors_moved(in_outline);
  std::optional<Value> tree = build(&outline, &loader_.live(), "", /*is_needed=*/true);
  // On the same ranks, each of those goes back to the ranks that had it.
  for (const std::string& name : unclaimed_) {
    if (!loader_.other_ranks.empty() && !in_outline.contains(name)) report_left_over(name);
  }
  if (!problems_.empty()) throw Error("", std::move(problems_));
  if (!tree) fail(Code::missing, "was not saved by this rank");
  return *std::move(tree);
}

void TreeView::report_left_over(const std::string& name) {
  if (loader_.options.allow_unexpected || saved_.index().items.at(name).shape) {
    loader_.details.unexpected.push_back(name);
  } else if (loader_.policy() != OtherRanks::refuse) {
    loader_.details.notes.push_back(name + " was another rank's alone, and is left out");
  } else {
    collect_problems("", problems_, [&] { loader_.refuse(saved_); });
    problems_.back().path = {name};
  }
}

std::optional<Value> TreeView::build(const Value* outline, const Value* live,
                                     const std::string& name, bool is_needed) {
  const Map now = live != nullptr && is_by_name_ ? children_of(*live) : Map();
  const bool leads_to_leaves = !now.empty() && !name.empty() && branches_.contains(name);
  // Where one rank saved a leaf, such as None, another may have saved more.
  if (leads_to_leaves && outline != nullptr && outline->is<bool>()) outline = nullptr;
  if (outline != nullptr ? outline->is<bool>() : !leads_to_leaves) {
    const bool is_wanted = outline == nullptr
                               ? live_.contains(name)
                               : !is_by_name_ || is_needed || live || unclaimed_.contains(name);
    return is_wanted ? read_leaf(name) : std::nullopt;
  }
  const Value& like = outline != nullptr ? *outline : *live;
  const Map before = outline != nullptr ? children_of(*outline) : Map();
  const bool takes_any_keys = like.is<Map>() && (now.empty() || live->is<Map>());
  // By their text, since another format may have made text of an integer.
  Dict<std::tuple<Value, const Value*, const Value*>> pairs;
  const auto note = [&](const Key& key) -> auto& {
    auto& pair = pairs[key_text(key)];
    if (std::get<0>(pair).is<None>())
      std::get<0>(pair) = key.is_name() ? Value(key.name()) : Value(key.index());
    return pair;
  };
  for (const auto& [key, child] : now) {
    if (takes_any_keys || outline == nullptr || before.contains(key))
      std::get<2>(note(key)) = &child;
  }
  for (const auto& [key, child] : before) std::get<1>(note(key)) = &child;
  Map children;
  for (const auto& [text, pair] : pairs) {
    const auto& [form, saved_child, live_child] = pair;
    const Key key = form.is<std::string>() ? Key(text) : Key(form.as<std::int64_t>());
    std::optional<Value> child =
        build(saved_child, live_child, name_of_child(name, key), !like.is<Map>());
    if (child) children.insert(key, *std::move(child));
  }
  const bool has_gone = is_by_name_ && children.empty() && !is_needed &&
                        (outline == nullptr || (live == nullptr && !before.empty()));
  if (has_gone || (!like.is<Map>() && children.size() < pairs.size())) return std::nullopt;
  return with_children(like, std::move(children));
}

std::optional<Value> TreeView::read_leaf(const std::string& name) {
  try {
    const Item& item = saved_.index().items.at(name);
    const Leaf* const live = live_.find(name);
    const bool is_own = live != nullptr && live->value.is<at::Tensor>();
    const at::Tensor local = is_own       ? live->value.as<at::Tensor>()
                             : item.shape ? model_for(name, item)
                                          : at::Tensor();
    const LiveTensor tensor = live_leaf(name, local, ranks_);
    if (item.shape && !tensor.box && !tensor.is_absent &&
        (is_own ? local.numel() > 0 : loader_.size > 1)) {
      if (!is_own && loader_.options.allow_unexpected) {
        loader_.details.unexpected.push_back(name);
        return std::nullopt;
      }
      if (!is_own)
        fail(Code::unexpected,
             "was saved in shards, and the object has no tensor there that shows "
             "this rank's part; create it before the load");
      if (loader_.size > 1 && local.sizes() != at::IntArrayRef(*item.shape))
        raise(mismatch(Code::wrong_shape, {}, "is no shard here, and was saved with shape",
                       shape_text(*item.shape), shape_text(local.sizes())));
    }
    const std::optional<ParamState> state = loader_.read(
        saved_, name, tensor, nullptr, [&] { return live != nullptr ? &live->value : nullptr; });
    if (!state) return std::nullopt;
    if (!tensor.box || !module_value(*state).is<Stored>()) return module_value(*state);
    // A copy, since leaves that are tied in the file are told apart by their addresses.
    Stored own = std::make_shared<const StoredTensor>(*module_value(*state).as<Stored>());
    loader_.details.shards[own.get()] = {local, is_own};
    return own;
  } catch (const Error& error) {
    if (stops_all_items(error)) throw;
    problems_.push_back(error.problems().front());
    problems_.back().path = name.empty() ? Path() : Path{name};
    return Value();
  }
}

// The shard whose name the leaf has, or else one that lies as this rank's did. Undefined if none.
at::Tensor TreeView::model_for(const std::string& name, const Item& item) {
  if (!models_) models_ = get_models_();
  const NamedTensors::Item* best = nullptr;
  const NamedTensors::Item* alike = nullptr;
  bool is_in_doubt = !loader_.other_ranks.empty();
  std::optional<Box> box;
  for (const NamedTensors::Item& model : models_->items) {
    const LiveTensor tensor = live_leaf("", model.second, ranks_);
    if (!tensor.box || at::IntArrayRef(tensor.shape) != at::IntArrayRef(*item.shape)) continue;
    if (mentions(name, model.first) && (!best || model.first.size() > best->first.size()))
      best = &model;
    if (is_in_doubt || std::ranges::count(*item.parts, *tensor.box, &SavedPart::box) == 0) continue;
    is_in_doubt = box && box != tensor.box;
    box = tensor.box;
    alike = &model;
  }
  if (best != nullptr) return best->second;
  return alike != nullptr && !is_in_doubt ? alike->second : at::Tensor();
}

}  // namespace optstate::detail
