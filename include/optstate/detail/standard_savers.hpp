// Savers for the standard library's types. A user's own Saver for one of them wins.
#pragma once

#include <algorithm>
#include <filesystem>  // Also for durations.
#include <functional>
#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "optstate/detail/convert.hpp"
#include "optstate/detail/struct_fields.hpp"

namespace optstate::detail {

template <class T>
struct StandardSaver {};

template <class T>
concept Streamed = requires(T object, std::iostream& stream) {
  typename T::result_type;
  stream << object;
  stream >> object;
};
template <class T>
concept RandomEngine = Streamed<T> && requires(T engine) { engine.discard(1); };
template <class T>
concept Distribution = Streamed<T> && requires { typename T::param_type; };

/// Through the text form that the standard defines.
template <class T>
  requires RandomEngine<T> || Distribution<T>
struct StandardSaver<T> {
  static std::string save(const T& object) {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text << object;
    return text.str();
  }

  static auto load(T& object, const std::string& saved) {
    T restored = object;
    // Reading normalizes a distribution's weights again, which may round them.
    if (save(object) != saved) {
      std::istringstream text(saved);
      text.imbue(std::locale::classic());
      std::string rest;
      if (!(text >> restored) || text >> rest || (RandomEngine<T> && save(restored) != saved)) {
        throw std::invalid_argument(RandomEngine<T>
                                        ? "is the state of another kind of random engine"
                                        : "is the state of another kind of distribution");
      }
    }
    return [&object, restored]() mutable { std::swap(object, restored); };
  }
};

template <class T>
concept SetLike = std::same_as<typename T::key_type, typename T::value_type> &&
                  requires(T& set, typename T::key_type key) { set.insert(key); };

template <SetLike Set>
struct StandardSaver<Set> {
  using Items = std::vector<typename Set::key_type>;

  static Items save(const Set& set) {
    Items items(set.begin(), set.end());
    // So that equal sets give equal files.
    if constexpr (std::totally_ordered<typename Set::key_type> &&
                  requires { typename Set::hasher; })
      std::sort(items.begin(), items.end());
    return items;
  }

  static auto load(Set& set, const Items& saved) {
    Set restored = set;  // With its comparison.
    restored.clear();
    restored.insert(saved.begin(), saved.end());
    return [&set, restored = std::move(restored)]() mutable { std::swap(set, restored); };
  }
};

template <>
struct StandardSaver<std::filesystem::path> {
  /// A string, or Bytes if it is not UTF-8.
  static Value save(const std::filesystem::path& path);
  static std::function<void()> load(std::filesystem::path& path, const Value& saved);
};

struct SavedDuration {
  Value count;
  /// In seconds, as a fraction.
  std::array<std::int64_t, 2> unit;
};

template <>
struct StructFields<SavedDuration> {
  static constexpr std::array<std::string_view, 2> kNames = {"count", "unit"};
  static auto tie(auto& duration) { return std::tie(duration.count, duration.unit); }
};

/// The count in another unit. Throws Error for a unit that is not positive.
Value count_in(const SavedDuration& saved, std::int64_t numerator, std::int64_t denominator);

/// With its unit, so that a field that changes from milliseconds to seconds keeps its meaning.
template <class Count, class Unit>
struct StandardSaver<std::chrono::duration<Count, Unit>> {
  using Duration = std::chrono::duration<Count, Unit>;

  static SavedDuration save(const Duration& duration) {
    return {encode(duration.count()), {Unit::num, Unit::den}};
  }
  static auto load(Duration& duration, const SavedDuration& saved) {
    Count count{};
    decode(count_in(saved, Unit::num, Unit::den), count);
    return [&duration, count] { duration = Duration(count); };
  }
};

}  // namespace optstate::detail
