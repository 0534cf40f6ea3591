#include "state/compare.hpp"

#include <algorithm>

#include "optstate/detail/convert.hpp"
#include "state/tensor_info.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// A double would round a large integer.
long double exactly(const Value& number) {
  if (const auto* flag = number.get_if<bool>()) return *flag ? 1 : 0;
  if (const auto* integer = number.get_if<std::int64_t>()) return *integer;
  return number.as<double>();
}

bool is_one_number_in_two_forms(const Value& a, const Value& b) {
  const Value x = number_of(a);
  const Value y = number_of(b);
  const auto is_number = [](const Value& v) { return v.is<double>() || v.is<std::int64_t>(); };
  const bool same_form = (info_of(a) && info_of(b)) || (a.is<double>() && b.is<double>()) ||
                         (a.is<std::int64_t>() && b.is<std::int64_t>());
  return !same_form && is_number(x) && is_number(y) && exactly(x) == exactly(y);
}

// In an order of their own. pickle describes a set as a call with a list.
Value arguments_of(const Object& object) {
  Tuple arguments = object.arguments;
  if ((object.name != "set" && object.name != "frozenset") || arguments.empty()) return arguments;
  if (List* const items = arguments.front().get_if<List>())
    std::ranges::sort(*items, {}, [](const Value& item) { return to_string(item); });
  return arguments;
}

bool is_kept_number(const Value& given, const Value& found) {
  const Value x = number_of(given);
  const Value y = number_of(found);
  if (x.is<None>() || y.is<None>() || (x.is<std::int64_t>() && y.is<std::int64_t>())) return false;
  const bool is_rounded = info_of(found) && info_of(found)->dtype == at::kFloat;
  return exactly(y) == (is_rounded ? static_cast<float>(exactly(x)) : exactly(x));
}

bool is_kept_tensor(const Value& given, const Value& found) {
  const auto* const a = given.get_if<at::Tensor>();
  const auto* const b = found.get_if<at::Tensor>();
  if (a == nullptr || b == nullptr || !is_plain_dense(*a) || !is_plain_dense(*b)) return false;
  return same_view(*a, *b) ||
         (a->scalar_type() != b->scalar_type() && given == Value(b->detach().to(a->scalar_type())));
}

}  // namespace

void Comparison::compare(const Map& a, const Map& b, const Trail& trail) const {
  for (const auto& [key, item] : a) {
    const Value* const other = b.find(key);
    other != nullptr ? compare(item, *other, trail / key) : report(&item, nullptr, trail / key);
  }
  for (const auto& [key, item] : b) {
    if (!a.contains(key)) report(nullptr, &item, trail / key);
  }
}

void Comparison::compare(const Value& a, const Value& b, const Trail& trail) const {
  if (intercept(a, b, trail) || is_one_number_in_two_forms(a, b)) return;
  if (a.is<Map>() && b.is<Map>()) return compare(a.as<Map>(), b.as<Map>(), trail);
  const std::vector<Value>* const first = items_of(a);
  const std::vector<Value>* const second = items_of(b);
  if (first != nullptr && second != nullptr && first->size() == second->size()) {
    for (std::size_t i = 0; i < first->size(); ++i) compare((*first)[i], (*second)[i], trail / i);
    return;
  }
  const auto* const x = a.get_if<Object>();
  const auto* const y = b.get_if<Object>();
  if (x == nullptr || y == nullptr || x->name != y->name) {
    if (a != b) report(&a, &b, trail);
    return;
  }
  bool differs = false;
  Comparison{intercept, [&](auto&&...) { differs = true; }}.compare(
      List{arguments_of(*x), x->state, x->items, x->entries},
      List{arguments_of(*y), y->state, y->items, y->entries}, trail);
  if (differs) report(&a, &b, trail);
}

std::vector<std::string> differences_from_given(const Value& given, const Value& found) {
  std::vector<std::string> paths;
  Comparison comparison;
  comparison.report = [&](const Value*, const Value*, const Trail& trail) {
    paths.push_back(to_string(trail.path()));
  };
  comparison.intercept = [&](const Value& a, const Value& b, const Trail& trail) {
    if (!a.is<Map>() || !b.is<Map>()) return is_kept_tensor(a, b) || is_kept_number(a, b);
    const Map& own = b.as<Map>();
    const bool has_new_keys = std::ranges::any_of(
        own, [&](const auto& item) { return !a.as<Map>().contains(item.first); });
    for (const auto& [key, item] : a.as<Map>()) {
      if (own.contains(key)) {
        comparison.compare(item, own.at(key), trail / key);
      } else if (!has_new_keys && !(item.is<Map>() && item.as<Map>().empty())) {
        comparison.report(&item, nullptr, trail / key);
      }
    }
    return true;
  };
  comparison.compare(given, found, {});
  return paths;
}

}  // namespace optstate::detail
