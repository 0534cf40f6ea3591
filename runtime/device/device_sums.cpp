#include "device/device_sums.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/ne.h>
#include <ATen/ops/sum.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include <bit>
#include <map>
#include <random>

#include "device/ring.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {
namespace {

// Each takes 12 bytes of scratch memory, and fewer would need more launches.
constexpr std::int64_t kBatchWords = 512 * kLineWords;

at::Tensor words_of(const at::Tensor& tensor) {
  const std::size_t offset = tensor.storage_offset() * tensor.itemsize();
  const int power = std::countr_zero(reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) |
                                     offset | tensor.nbytes() | sizeof(std::int32_t));
  return tensor_over(tensor.storage(), std::array{at::kChar, at::kShort, at::kInt}.at(power),
                     {static_cast<std::int64_t>(tensor.nbytes() >> power)}, {1},
                     static_cast<std::int64_t>(offset >> power));
}

at::Tensor brought_to_host(const at::Tensor& tensor) {
  const std::array copies{TensorCopy{at::empty(tensor.sizes(), tensor.scalar_type()), tensor}};
  copy_all(copies);
  return copies[0].to;
}

}  // namespace

const std::array<std::uint32_t, kLineWords>& line_keys() {
  static const auto keys = [] {
    std::array<std::uint32_t, kLineWords> all{};
    std::ranges::generate(all, [numbers = std::mt19937()]() mutable { return numbers() | 1U; });
    return all;
  }();
  return keys;
}

DeviceSums::DeviceSums(std::span<const at::Tensor> tensors, at::Device device) {
  std::map<std::pair<at::ScalarType, std::int64_t>, std::size_t> open_batches;
  std::int64_t all_lines = 0;
  std::int64_t most_words = 0;
  std::int64_t most_gathered = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].device() != device) continue;
    const at::Tensor words = words_of(tensors[i]);
    for (std::int64_t done = 0, size = 0; done < words.numel(); done += size) {
      const std::int64_t width = std::min(words.numel() - done, kLineWords);
      const std::int64_t lines = std::min(words.numel() - done, kBatchWords) / width;
      size = lines * width;
      auto [batch, is_new] = open_batches.try_emplace({words.scalar_type(), size});
      if (is_new || (std::ssize(batches_[batch->second]) + 1) * size > kBatchWords) {
        batch->second = batches_.size();
        batches_.emplace_back();
      }
      std::vector<Part>& parts = batches_[batch->second];
      parts.push_back({i, done / kLineWords,
                       tensor_over(words.storage(), words.scalar_type(), {lines, width}, {width, 1},
                                   words.storage_offset() + done)});
      all_lines += lines;
      most_words = std::max(most_words, std::ssize(parts) * size);
      if (parts.size() > 1) most_gathered = std::max(most_gathered, std::ssize(parts) * size);
    }
  }
  const c10::DeviceGuard guard(device);
  const auto longs = at::TensorOptions(at::kLong).device(device);
  keys_ = at::empty({kLineWords}, longs);
  gathered_ = at::empty({most_gathered}, longs.dtype(at::kInt));
  products_ = at::empty({most_words}, longs);
  sums_ = at::empty({2, all_lines}, longs);
  differs_ = at::empty({all_lines}, longs.dtype(at::kBool));
  pinned_keys_ = at::empty({kLineWords}, at::TensorOptions(at::kLong).pinned_memory(true));
  std::ranges::copy(line_keys(), pinned_keys_.mutable_data_ptr<std::int64_t>());
  keys_.copy_(pinned_keys_, /*non_blocking=*/true);
  sum_into(sums_[0]);
}

void DeviceSums::sum_into(const at::Tensor& sums) const {
  std::int64_t row = 0;
  for (const std::vector<Part>& batch : batches_) {
    at::Tensor words = batch.front().words;
    const std::int64_t lines = std::ssize(batch) * words.size(0);
    const std::int64_t width = words.size(1);
    if (batch.size() > 1) {
      std::vector<at::Tensor> all;
      for (const Part& part : batch) all.push_back(part.words);
      words = tensor_over(gathered_.storage(), words.scalar_type(), {lines, width}, {width, 1});
      at::cat_out(words, all);
    }
    at::Tensor products = tensor_over(products_.storage(), at::kLong, {lines, width}, {width, 1});
    at::Tensor rows = sums.narrow(0, row, lines);
    at::mul_out(products, words, keys_.narrow(0, 0, width));
    at::sum_out(rows, products, c10::DimVector{1});
    row += lines;
  }
}

template <class Visit>
void DeviceSums::for_each_line(const Visit& visit) const {
  std::size_t row = 0;
  for (const std::vector<Part>& batch : batches_) {
    for (const Part& part : batch) {
      for (std::int64_t i = 0; i < part.words.size(0); ++i)
        visit(row++, part.position, static_cast<std::size_t>(part.first_line + i));
    }
  }
}

void DeviceSums::read(std::vector<std::vector<std::uint64_t>>& by_position) const {
  const at::Tensor sums = brought_to_host(sums_[0]);
  const auto* const numbers = sums.const_data_ptr<std::int64_t>();
  for_each_line([&](std::size_t row, std::size_t position, std::size_t line) {
    std::vector<std::uint64_t>& own = by_position[position];
    own.resize(std::max(own.size(), line + 1));
    own[line] = numbers[row];
  });
}

std::vector<std::size_t> DeviceSums::changed() const {
  const c10::InferenceMode as_the_constructor_may_have_been;
  sum_into(sums_[1]);
  at::Tensor differs = differs_;
  differs = brought_to_host(at::ne_out(differs, sums_[0], sums_[1]));
  const bool* const flags = differs.const_data_ptr<bool>();
  std::vector<std::size_t> found;
  for_each_line([&](std::size_t row, std::size_t position, std::size_t /*line*/) {
    if (flags[row] && (found.empty() || found.back() != position)) found.push_back(position);
  });
  return found;
}

}  // namespace optstate::detail
