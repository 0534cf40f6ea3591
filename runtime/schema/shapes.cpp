// What rules can do with shapes.
#include <algorithm>
#include <numeric>

#include "optstate/detail/arithmetic.hpp"

namespace optstate::detail::rule {

Sizes::Sizes(Integer size) : sizes{size} {
  if (size < 0) throw Undefined("a size is negative");
}

Shape shape(std::initializer_list<Sizes> items) {
  Shape joined;
  for (const Sizes& item : items) joined.append(item.sizes);
  return joined;
}

std::size_t position(std::size_t size, Integer index) {
  const auto count = static_cast<Integer>(size);
  if (index < -count || index >= count) throw Undefined("an index is out of range");
  return index < 0 ? index + count : index;
}

Integer item(at::IntArrayRef shape, Integer index) { return shape[position(shape.size(), index)]; }

Integer sum(at::IntArrayRef shape) {
  return std::accumulate(shape.begin(), shape.end(), Integer{0}, Exact<Integer>::add);
}

Integer argmax(at::IntArrayRef shape) {
  return static_cast<Integer>(
      position(shape.size(), std::ranges::max_element(shape) - shape.begin()));
}

Shape repeat(at::IntArrayRef shape, Integer count) {
  constexpr std::size_t kMostDims = 64;
  Shape all;
  for (Integer i = 0; i < count && !shape.empty(); ++i) {
    all.append(shape.begin(), shape.end());
    if (all.size() > kMostDims) throw Undefined("a shape has more than 64 dimensions");
  }
  return all;
}

Shape merged(at::IntArrayRef shape, Integer limit) {
  Shape sizes{shape.empty() ? 1 : shape.front()};
  for (std::size_t i = 1; i < shape.size(); ++i) {
    if (multiply(sizes.back(), shape[i]) > limit) sizes.push_back(1);
    sizes.back() *= shape[i];
  }
  return sizes;
}

Integer prod(at::IntArrayRef shape) {
  return std::accumulate(shape.begin(), shape.end(), Integer{1}, Exact<Integer>::multiply);
}

Integer min_of(at::IntArrayRef shape) {
  return item(shape, std::ranges::min_element(shape) - shape.begin());
}
Integer max_of(at::IntArrayRef shape) { return shape[argmax(shape)]; }

Shape slice(at::IntArrayRef shape, std::optional<Integer> begin, std::optional<Integer> end) {
  const Integer rank = std::ssize(shape);
  const auto position = [&](Integer given, Integer lowest) {
    return std::clamp(given < 0 ? given + rank : given, lowest, rank);
  };
  const Integer first = position(begin.value_or(0), 0);
  return Shape(shape.begin() + first, shape.begin() + position(end.value_or(rank), first));
}

bool allows(const Shapes& allowed, at::IntArrayRef shape) {
  const auto fits = [](Integer wanted, Integer size) {
    return wanted == kAnySize || wanted == size;
  };
  return std::ranges::any_of(allowed, [&](const std::optional<Shape>& pattern) {
    return !pattern || std::ranges::equal(*pattern, shape, fits);
  });
}

bool allows(const Dtypes& allowed, at::ScalarType dtype) {
  return std::ranges::any_of(allowed,
                             [&](const auto& one) { return one.value_or(dtype) == dtype; });
}

}  // namespace optstate::detail::rule
