#include <algorithm>
#include <iostream>

#include "cli/input.hpp"
#include "cli/json.hpp"
#include "device/checked_reads.hpp"
#include "formats/layouts/python_layout.hpp"
#include "formats/layouts/select.hpp"
#include "pipeline/analysis/difference.hpp"
#include "state/compare.hpp"
#include "state/renaming.hpp"
#include "state/tensor_info.hpp"
#include "state/walk.hpp"

namespace optstate::cli {
namespace {

using detail::Trail;

class Differ {
 public:
  /// Each has a path and a message.
  Json differences(detail::Document& a, detail::Document& b) {
    entries(a, b);
    const std::vector<detail::TensorDifference> tensors =
        detail::differences_of(pairs_, {.progress = progress_bar("comparing")});
    auto tensor = tensors.begin();
    Json all = Json::array();
    for (auto& [path, message] : found_) {
      const detail::TensorDifference* const found = message ? nullptr : &*tensor++;
      if (found != nullptr && !found->has_other_bits) continue;
      all.push_back({{"path", std::move(path)}, {"message", message ? *message : found->text()}});
      if (found == nullptr) continue;
      all.back().update({{"elements", found->elements},
                         {"differing", found->differing},
                         {"non_finite", found->non_finite},
                         {"largest_difference", found->largest}});
    }
    return all;
  }

 private:
  struct Finding {
    std::string path;
    std::optional<std::string> message;  // None for the next of `pairs_`, which may prove equal.
  };

  void entries(detail::Document& a, detail::Document& b) {
    both_sides(a, b, {}, [&](detail::Entry& x, detail::Entry& y, const Trail& trail) {
      if (x.index() != y.index()) {
        report(trail, "an optimizer in only one file");
      } else if (auto* state = std::get_if<detail::StateTable>(&x)) {
        optimizers(*state, std::get<detail::StateTable>(y), trail);
      } else {
        walk_.compare(std::get<Value>(x), std::get<Value>(y), trail);
      }
    });
  }

  static Path path_of(const Trail& trail) {
    Path path = trail.path();
    if (!path.empty() && path.front().key == Key(detail::kRootEntry)) path.erase(path.begin());
    return path;
  }

  void report(const Trail& trail, std::optional<std::string> what) {
    found_.push_back({to_string(path_of(trail)), std::move(what)});
  }

  template <class Entries, class Compare>
  void both_sides(Entries& a, Entries& b, const Trail& trail, Compare compare) {
    for (auto& [key, x] : a) {
      if (auto* y = b.find(key)) {
        compare(x, *y, trail / key);
      } else {
        report(trail / key, "only in the first");
      }
    }
    for (const auto& entry : b) {
      if (!a.contains(entry.first)) report(trail / entry.first, "only in the second");
    }
  }

  void show(const Value* a, const Value* b, const Trail& trail) {
    if (a == nullptr || b == nullptr)
      return report(trail, a != nullptr ? "only in the first" : "only in the second");
    report(trail, to_string(*a) == to_string(*b) ? to_string(*a) + ", with other contents"
                                                 : to_string(*a) + " -> " + to_string(*b));
  }

  bool takes_over(const Value& a, const Value& b, const Trail& trail) {
    if (detail::is_python_optimizer(a) && detail::is_python_optimizer(b)) {
      detail::StateTable x = detail::from_python(a.as<Map>());
      detail::StateTable y = detail::from_python(b.as<Map>());
      optimizers(x, y, trail);
      return true;
    }
    if (are_comparable_tensors(a, b)) {
      pairs_.push_back({a, b, path_of(trail)});
      report(trail, std::nullopt);
      return true;
    }
    // A tensor that is still in its file equals no other.
    const auto fetched = [](const Value& tensor) {
      return Value(detail::fetch_now(tensor, false, 0));
    };
    return detail::info_of(a) && to_string(a) == to_string(b) && fetched(a) == fetched(b);
  }

  // Tensors of one element show their values instead.
  static bool are_comparable_tensors(const Value& a, const Value& b) {
    const std::optional<detail::TensorInfo> x = detail::info_of(a);
    const std::optional<detail::TensorInfo> y = detail::info_of(b);
    return x && y && !x->sparse && !y->sparse && x->dtype == y->dtype && x->shape == y->shape &&
           to_string(a) == to_string(b);
  }

  void optimizers(detail::StateTable& a, detail::StateTable& b, const Trail& trail) {
    if (!a.kind.empty() && !b.kind.empty() && a.kind != b.kind)
      report(trail / "kind", detail::escaped(a.kind + " -> " + b.kind));
    if (a.has_names != b.has_names) {
      report(trail, "only one file has parameter names");
      const detail::StateTable& named = a.has_names ? a : b;
      std::vector<std::string> names;
      for (std::size_t row = 0; row < named.size(); ++row) names.push_back(named.name(row));
      if (a.size() == b.size()) detail::assign_names(a.has_names ? b : a, names);
    }
    const StateDict first = state_dict_of(a);
    const StateDict second = state_dict_of(b);
    groups(first.groups, second.groups, trail / "param_groups");
    walk_.compare(a.global, b.global, trail / "global");
    both_sides(first.params, second.params, trail,
               [&](const ParamState& x, const ParamState& y, const Trail& here) {
                 walk_.compare(x.state, y.state, here);
               });
  }

  // Groups pair by their members where they can, as in a load, and otherwise in order.
  void groups(std::vector<ParamGroup> a, std::vector<ParamGroup> b, const Trail& trail) {
    if (a.size() != b.size()) report(trail, c10::str(a.size(), " groups -> ", b.size()));
    for (ParamGroup& group : a) std::ranges::sort(group.params);
    for (ParamGroup& group : b) std::ranges::sort(group.params);
    for (std::size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
      const auto rest = std::span(b).subspan(i);
      if (const auto twin = std::ranges::find(rest, a[i].params, &ParamGroup::params);
          twin != rest.end()) {
        std::swap(b[i], *twin);
      } else {
        report(trail / i, "has other members");
      }
      walk_.compare(a[i].options, b[i].options, trail / i);
    }
  }

  detail::Comparison walk_{std::bind_front(&Differ::takes_over, this),
                           std::bind_front(&Differ::show, this)};
  std::vector<Finding> found_;
  std::vector<detail::TensorPair> pairs_;
};

// Each process seeds a generator anew, unless its program does. That counts only once it is used.
void drop_unused_generators(detail::Document& document) {
  detail::Entry* const entry = document.find(detail::kGeneratorsEntry);
  Value* const value = entry != nullptr ? std::get_if<Value>(entry) : nullptr;
  if (value == nullptr || !value->is<Map>()) return;
  Map used;
  for (const auto& [name, state] : value->as<Map>()) {
    const Map fields = state.is<Map>() ? state.as<Map>() : Map();
    if (fields.contains("state") &&
        (!fields.contains("is_used") || fields.at("is_used") == Value(true)))
      used.insert(name, fields.at("state"));
  }
  *value = std::move(used);
}

detail::Document read_side(const detail::Location& path, const Arguments& arguments) {
  detail::Document document;
  detail::naming_action("cannot read " + path.text(), [&] {
    document = open_input(path, arguments).document;
    const detail::CheckedReads checked;
    detail::replace_tensors(document,
                            [&](const Value& tensor) { return checked.of(tensor, path.text()); });
    for (auto& [name, entry] : document) {
      if (auto* state = std::get_if<detail::StateTable>(&entry)) settle_kind(*state, arguments);
    }
  });
  return document;
}

void print(const Json& differences) {
  for (const Json& each : differences) {
    const std::string path = each["path"];
    std::cout << (path.empty() ? "" : path + ": ") << each["message"].get<std::string>() << '\n';
  }
  const std::size_t count = differences.size();
  std::cout << (count == 0 ? "no differences" : detail::counted(count, "difference")) << '\n';
}

}  // namespace

int diff(const Arguments& arguments) {
  detail::Document a = read_side(arguments.input, arguments);
  detail::Document b = read_side(arguments.second, arguments);
  // One format may split a dict into entries where another keeps it whole.
  if (a.contains(detail::kRootEntry) != b.contains(detail::kRootEntry)) {
    a = detail::with_entries(std::move(a));
    b = detail::with_entries(std::move(b));
  }
  // Another program's file has none.
  if (!a.contains(detail::kGeneratorsEntry)) b.erase(detail::kGeneratorsEntry);
  if (!b.contains(detail::kGeneratorsEntry)) a.erase(detail::kGeneratorsEntry);
  drop_unused_generators(a);
  drop_unused_generators(b);
  Json found;
  detail::naming_action(
      "cannot compare " + arguments.input.text() + " with " + arguments.second.text(),
      [&] { found = Differ().differences(a, b); });
  if (arguments.json) {
    std::cout << text_of({{"equal", found.empty()}, {"differences", found}}) << '\n';
  } else {
    print(found);
  }
  return found.empty() ? kFine : kBadInput;
}

}  // namespace optstate::cli
