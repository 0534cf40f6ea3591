// Loads values into users' own types for Checkpoint: the inverse of capture.hpp.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "optstate/detail/capture.hpp"
#include "optstate/detail/stage.hpp"

namespace optstate::detail {

/// Prepares the changes that make `live` equal `saved`.
template <class T>
void stage(const Value& saved, T& live, const Stage& here);

/// A new object that holds `saved` at once, with what `saved` lacks taken from `base`.
template <class T>
T staged_copy(const Value& saved, T base, const Stage& here) {
  std::vector<Commit> commits;
  stage(saved, base, here.into(commits));
  for (const Commit& commit : commits) commit();
  return base;
}

/// Swaps `rebuilt` in after the changes that were staged on its items.
template <class T>
void commit_swap(T& live, const std::shared_ptr<T>& rebuilt, const Stage& here) {
  here.on_commit([&live, rebuilt] {
    using std::swap;
    swap(live, *rebuilt);
  });
}

// A container with other keys or another length is rebuilt. Its items start as copies of the live
// ones, so tensors keep their devices, and parameters and generators their identity.
template <MapLike T>
void stage_container(const Value& saved, T& live, const Stage& here) {
  using Item = typename T::mapped_type;
  const Map* const entries = here.entries(saved);
  if (entries == nullptr) return;
  const auto is_saved = [&](const auto& item) { return entries->contains(item.first); };
  std::shared_ptr<T> rebuilt;
  if (live.size() != entries->size() || !std::all_of(live.begin(), live.end(), is_saved)) {
    rebuilt = std::make_shared<T>();
    for (const auto& entry : *entries) {
      here.at(entry.first).attempt([&] {
        (*rebuilt)[decode_key<typename T::key_type>(entry.first)];
      });
    }
    for (const auto& item : live) {
      if constexpr (std::same_as<Item, at::Tensor>) {
        if (!is_saved(item) && here.keeps_missing(item.first, item.second))
          (*rebuilt)[item.first] = item.second;
      }
      if constexpr (std::copyable<Item>) {
        if (is_saved(item)) (*rebuilt)[item.first] = item.second;
      }
    }
  }
  const Stage inside = here.among(live.size(), rebuilt ? rebuilt->size() : live.size());
  for (auto& [key, item] : rebuilt ? *rebuilt : live) {
    if (const Value* const value = entries->find(key)) stage(*value, item, inside.at(key));
  }
  if (rebuilt) commit_swap(live, rebuilt, here);
}

template <class T>
void report_leaves(const T& before, const T& after, const Stage& here) {
  if (std::max(before.size(), after.size()) > kShortList) {
    here.among(before.size(), after.size());
    return;
  }
  const auto listed = [](const T& leaves) {
    List items;
    for (const auto& leaf : leaves) items.push_back(encode_leaf<typename T::value_type>(leaf));
    return items;
  };
  here.report(listed(before), listed(after));
}

template <Sequence T>
void stage_container(const Value& saved, T& live, const Stage& here) {
  using Item = typename T::value_type;
  constexpr bool kHasLeaves = Leaf<Item> && !HasSaver<Item>;
  constexpr bool kCanResize = std::default_initializable<Item>;  // Samplers, for one, are not.
  const std::vector<Value>* const items =
      here.items(saved, kCanResize ? std::nullopt : std::optional(live.size()));
  if (items == nullptr) return;
  const auto rebuilt = kHasLeaves || items->size() != live.size() ? std::make_shared<T>() : nullptr;
  if constexpr (kHasLeaves) {
    for (std::size_t i = 0; i < items->size(); ++i)
      here.at(i).attempt([&] { rebuilt->push_back(decode_leaf<Item>((*items)[i])); });
    report_leaves(live, *rebuilt, here);
  } else {
    if constexpr (std::copyable<Item>) {
      if (rebuilt) *rebuilt = live;
    }
    if constexpr (kCanResize) {
      if (rebuilt) rebuilt->resize(items->size());
    }
    const Stage inside = here.among(live.size(), items->size());
    auto item = (rebuilt ? *rebuilt : live).begin();
    for (std::size_t i = 0; i < items->size(); ++i) stage((*items)[i], *item++, inside.at(i));
  }
  if (rebuilt) commit_swap(live, rebuilt, here);
}

template <Array T>
void stage_container(const Value& saved, T& live, const Stage& here) {
  const std::vector<Value>* const items = here.items(saved, live.size());
  const Stage inside = here.among(live.size(), live.size());
  for (std::size_t i = 0; items != nullptr && i < live.size(); ++i)
    stage((*items)[i], live[i], inside.at(i));
}

template <NumberList T>
void stage_numbers(const Value& saved, T& live, const Stage& here) {
  using Item = typename T::value_type;
  constexpr at::ScalarType kDtype = dtype_of_number<Item>();
  const std::optional<std::size_t> count =
      Stage::count_of(saved, Array<T> ? std::optional(live.size()) : std::nullopt);
  if (!count) return stage_container(saved, live, here);
  const bool is_long = std::max(*count, live.size()) > kShortList;
  if (is_long) here.among(live.size(), *count);
  if (!here.has_data(saved)) return;
  const auto resized = [&] {
    auto made = std::make_shared<T>();
    if constexpr (!Array<T>) made->resize(*count);
    return made;
  };
  if constexpr (requires { live.data(); }) {
    if (is_long && here.can_fill(saved, kDtype)) {
      const std::shared_ptr<T> rebuilt = *count == live.size() ? nullptr : resized();
      here.fill(saved, tensor_of_numbers(rebuilt ? *rebuilt : live, rebuilt));
      if (rebuilt) commit_swap(live, rebuilt, here);
      return;
    }
  }
  const at::Tensor numbers = here.numbers(saved, kDtype);
  const std::shared_ptr<T> rebuilt = resized();
  std::copy_n(static_cast<const Item*>(numbers.const_data_ptr()), *count, rebuilt->begin());
  if (!is_long) report_leaves(live, *rebuilt, here);
  commit_swap(live, rebuilt, here);
}

template <class T>
void stage_through_saver(const Value& saved, T& live, const Stage& here) {
  here.attempt([&] {
    if constexpr (std::same_as<T, at::Generator>) {
      // Inside another Saver's state, which is filled at once, this may be the live handle.
      if (here.is_eager() && live.defined()) live = live.clone();
    }
    const std::size_t earlier_problems = here.problem_count();
    auto state = staged_copy(saved, Saver<T>::save(live), here.eagerly());
    if (here.problem_count() == earlier_problems && here.has_data(saved)) {
      here.on_commit(Saver<T>::load(live, std::move(state)));
    }
  });
}

template <class T>
void stage(const Value& saved, T& live, const Stage& here) {
  if constexpr (std::is_const_v<T>) {
    static_assert(!std::is_const_v<T>,
                  "optstate: a checkpoint must be able to load into this, so it cannot be const");
  } else if constexpr (HasSaver<T>) {
    stage_through_saver(saved, live, here);
  } else if constexpr (Archived<T>) {
    here.attempt([&] {
      stage_archive(saved,
                    {.save = [&live](auto& archive) { save_archived(live, archive); },
                     .load = [&live](auto& archive) { live.load(archive); },
                     .type = &typeid(live)},
                    here);
    });
  } else if constexpr (std::same_as<T, at::Tensor>) {
    here.on_commit(assignment(live, here.tensor(saved, live)));
  } else if constexpr (Leaf<T>) {
    here.attempt([&] {
      T decoded = decode_leaf<T>(saved);
      here.report(encode_leaf(live), encode_leaf(decoded));
      here.on_commit(assignment(live, std::move(decoded)));
    });
  } else if constexpr (Dynamic<T>) {
    here.attempt([&] {
      T decoded{};
      decode(here.value(saved), decoded);
      here.report(live, saved);
      here.on_commit(assignment(live, std::move(decoded)));
    });
  } else if constexpr (Optional<T>) {
    if (saved.is<None>()) {
      here.report(capture(live), saved);
      here.on_commit(assignment(live, T()));
    } else if (live) {
      stage(saved, *live, here);
    } else if constexpr (!std::default_initializable<typename T::value_type>) {
      here.attempt(
          [] { throw std::invalid_argument("is empty, and has no default; create it first"); });
    } else {
      const auto rebuilt = std::make_shared<T>(std::in_place);
      here.report(None(), saved);
      stage(saved, **rebuilt, here.quietly());
      commit_swap(live, rebuilt, here);
    }
  } else if constexpr (NumberList<T>) {
    here.attempt([&] { stage_numbers(saved, live, here); });
  } else if constexpr (MapLike<T> || Sequence<T> || Array<T>) {
    stage_container(saved, live, here);
  } else if constexpr (TupleLike<T>) {
    if (const auto* const items = here.items(saved, std::tuple_size_v<T>)) {
      for_each_index<std::tuple_size_v<T>>(
          [&](auto i) { stage((*items)[i], std::get<i>(live), here.at(i.value)); });
    }
  } else if constexpr (PlainStruct<T>) {
    static constexpr auto kNames = StructFields<T>::kNames;
    const Map* const fields = here.fields(saved, kNames);
    for_each_index<kNames.size()>([&](auto i) {
      if (const Value* const field = fields == nullptr ? nullptr : fields->find(kNames[i])) {
        stage(*field, std::get<i>(StructFields<T>::tie(live)), here.at(kNames[i]));
      }
    });
  }
}

}  // namespace optstate::detail
