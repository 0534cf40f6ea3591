// The one walk that says where two values differ.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "optstate/value.hpp"
#include "state/failure.hpp"

namespace optstate::detail {

/// Forms that formats and languages exchange count as equal: a list and a tuple, dicts of any
/// class, a set in any order, and one number as an integer, a float or a tensor.
struct Comparison {
  /// Sees each pair first. Returns whether it has dealt with it.
  std::function<bool(const Value& a, const Value& b, const Trail&)> intercept;
  /// One is null for a key that only the other side has.
  std::function<void(const Value* a, const Value* b, const Trail&)> report;

  void compare(const Value& a, const Value& b, const Trail& trail) const;
  void compare(const Map& a, const Map& b, const Trail& trail) const;
};

/// The paths at which an object's state differs from the one that it was given. It may have moved
/// a tensor or widened it, and may have keys of its own, which can stand for others that it lacks.
std::vector<std::string> differences_from_given(const Value& given, const Value& found);

}  // namespace optstate::detail
