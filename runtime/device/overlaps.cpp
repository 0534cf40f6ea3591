#include "device/overlaps.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <span>

#include "device/copy.hpp"
#include "state/failure.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {
namespace {

std::uint64_t start_of(const Filling& filling) { return address_of(filling.live); }

std::uint64_t end_of(const Filling& filling) {
  const at::Tensor& live = filling.live;
  return start_of(filling) + checked_byte_span(live.scalar_type(), live.sizes(), live.strides());
}

// Writes all their values to a stand-in for their memory, and sees whether each survives.
void require_survival(std::span<const Filling> cluster, std::uint64_t end,
                      const std::function<at::Tensor(const Value&)>& fetch) {
  constexpr std::uint64_t kWidestElement = 16;
  const std::uint64_t start = start_of(cluster.front()) / kWidestElement * kWidestElement;
  const auto size = (end - start + kWidestElement - 1) / kWidestElement * kWidestElement;
  const at::Tensor memory = at::empty({static_cast<std::int64_t>(size)}, at::kByte);
  const auto stand_in = [&](const Filling& each) {
    const auto offset =
        static_cast<std::int64_t>(start_of(each) - start) / each.live.element_size();
    return memory.view(each.live.scalar_type())
        .as_strided(each.live.sizes(), each.live.strides(), offset);
  };
  for (const Filling& each : cluster) copy_whole(stand_in(each), fetch(each.source));
  for (const Filling& each : cluster) {
    if (Value(stand_in(each)) != Value(fetch(each.source)))
      fail(Code::ambiguous, "the live tensor ", to_string(each.live),
           " overlaps another, but the two were saved with different values");
  }
}

}  // namespace

void require_all_can_hold(std::vector<Filling> fillings,
                          const std::function<at::Tensor(const Value&)>& fetch) {
  std::ranges::sort(fillings, {}, start_of);
  for (auto first = fillings.begin(); first != fillings.end();) {
    std::uint64_t end = end_of(*first);
    auto last = std::next(first);
    for (; last != fillings.end() && start_of(*last) < end &&
           last->live.device() == first->live.device();
         ++last)
      end = std::max(end, end_of(*last));
    if (last - first > 1) require_survival({first, last}, end, fetch);
    first = last;
  }
}

}  // namespace optstate::detail
