#include "pipeline/analysis/average.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "device/checked_reads.hpp"
#include "device/image.hpp"
#include "device/transfer.hpp"
#include "pipeline/analysis/numbers.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

using Runs = std::function<std::span<const std::byte>(std::size_t input)>;

template <class Visit>
void in_lanes(std::size_t count, const Visit& visit) {
  vectorized([count, visit] {
    std::size_t at = 0;
    for (; at + kLanes <= count; at += kLanes) {
      for (std::size_t lane = 0; lane < kLanes; ++lane) visit(at + lane);
    }
    for (; at < count; ++at) visit(at);
  });
}

// Zero times a NaN or an infinity is NaN.
template <class Sum>
bool are_finite(const std::vector<Sum>& whole_lanes) {
  std::array<Sum, kLanes> zeros{};
  for (std::size_t at = 0; at < whole_lanes.size(); at += kLanes) {
#pragma GCC unroll 4
    for (std::size_t lane = 0; lane < kLanes; ++lane) zeros[lane] += 0 * whole_lanes[at + lane];
  }
  return zeros == std::array<Sum, kLanes>{};
}

// Returns an input that has a NaN, or an infinity that another lacks.
template <class T, class Sum = double>
std::optional<std::size_t> write_mean(std::size_t inputs, const Runs& run_of,
                                      std::span<std::byte> out) {
  const std::size_t count = out.size() / sizeof(T);
  // The only zero that keeps the sign of either.
  std::vector<Sum> storage(round_up(count, kLanes), -0.0);
  Sum* const sums = storage.data();
  for (std::size_t input = 0; input < inputs; ++input) {
    const auto* const numbers = reinterpret_cast<const T*>(run_of(input).data());
    in_lanes(count, [=](std::size_t i) { sums[i] += static_cast<Sum>(numbers[i]); });
  }
  const auto divisor = static_cast<Sum>(inputs);
  const auto means = std::make_unique_for_overwrite<T[]>(count);  // `out` may not be aligned.
  in_lanes(count,
           [=, mean = means.get()](std::size_t i) { mean[i] = static_cast<T>(sums[i] / divisor); });
  std::ranges::copy(std::as_bytes(std::span(means.get(), count)), out.begin());
  if (vectorized([&] { return are_finite(storage); })) return std::nullopt;
  const auto is_finite = [](auto number) { return std::isfinite(static_cast<Sum>(number)); };
  std::optional<std::size_t> with_non_finite;
  bool is_one_mask = true;
  for (std::size_t input = 0; input < inputs; ++input) {
    const auto* const numbers = reinterpret_cast<const T*>(run_of(input).data());
    for (std::size_t i = 0; i < count; ++i) {
      if (is_finite(sums[i])) continue;
      if (std::isnan(static_cast<Sum>(numbers[i]))) return input;
      is_one_mask = is_one_mask && static_cast<Sum>(numbers[i]) == sums[i];
      if (!is_finite(numbers[i])) with_non_finite = input;
    }
  }
  return is_one_mask ? std::nullopt : with_non_finite;
}

struct Term {
  const std::string* checkpoint;
  Value tensor;
};

// The bytes of one mean, dense and in the first term's order of dimensions.
class MeanInput final : public Input {
 public:
  MeanInput(std::string name, std::vector<Term> terms)
      : name_(std::move(name)),
        terms_(std::move(terms)),
        layout_(extent_of(terms_.front().tensor, /*row_major=*/false)),
        dtype_(info_of(terms_.front().tensor)->dtype) {}

  const Dims& strides() const { return layout_.strides; }
  std::uint64_t size() const override { return layout_.size; }

  void read_with(Cache /*cache*/, std::uint64_t offset, std::span<std::byte> out) const override {
    for (std::size_t at = 0; at < out.size(); at += kChunkBytes)
      read_chunk(offset + at, out.subspan(at, std::min<std::size_t>(kChunkBytes, out.size() - at)));
  }

 private:
  void read_chunk(std::uint64_t offset, std::span<std::byte> out) const {
    const Mapping memory(kHugePageBytes);
    if (out.size() == kChunkBytes) memory.use_huge_pages(memory.size());  // For a direct read.
    const std::span<std::byte> buffer(memory.data(), out.size());
    const Runs run_of = [&](std::size_t input) {
      read_run(terms_[input].tensor, {name_}, {dtype_, layout_.strides}, offset, buffer);
      return buffer;
    };
    const std::size_t inputs = terms_.size();
    std::optional<std::size_t> bad;
    switch (c10::toRealValueType(dtype_)) {
      case at::kHalf: bad = write_mean<at::Half>(inputs, run_of, out); break;
      case at::kBFloat16: bad = write_mean<at::BFloat16>(inputs, run_of, out); break;
      case at::kFloat: bad = write_mean<float>(inputs, run_of, out); break;
      case at::kDouble: bad = write_mean<double, long double>(inputs, run_of, out); break;
      default: read_common(run_of, out);
    }
    if (bad)
      raise({.code = Code::bad_value,
             .path = {name_},
             .message = "is not finite in " + *terms_[*bad].checkpoint + "; leave that one out"});
  }

  void read_common(const Runs& run_of, std::span<std::byte> out) const {
    std::ranges::copy(run_of(0), out.begin());
    for (std::size_t input = 1; input < terms_.size(); ++input) {
      if (std::ranges::equal(run_of(input), out)) continue;
      raise({.code = Code::unsupported,
             .path = {name_},
             .message = c10::str("differs in ", *terms_[input].checkpoint, ", and ",
                                 dtype_name(dtype_), " values have no mean")});
    }
  }

  std::string name_;
  std::vector<Term> terms_;
  Extent layout_;
  at::ScalarType dtype_;
};

Value mean_of(const std::string& name, std::vector<Term> terms) {
  const TensorInfo info = *info_of(terms.front().tensor);
  auto mean = std::make_shared<StoredTensor>(StoredTensor{info.dtype, {}, Dims(info.shape)});
  const auto input = std::make_shared<MeanInput>(name, std::move(terms));
  mean->strides = input->strides();
  mean->payload = std::make_shared<Payload>(Payload{input, Checksum::none, {{0, input->size()}}});
  return Stored(mean);
}

std::string layout_of(const Value& value) {
  const std::optional<TensorInfo> info = info_of(value);
  if (!info) return "no tensor";
  return c10::str(info->sparse ? "sparse " : "", dtype_name(info->dtype), shape_text(info->shape));
}

void require_one_layout(const std::vector<WeightsOf>& inputs) {
  const Map& expected = inputs.front().weights;
  Problems problems;
  for (const auto& [checkpoint, weights] : inputs) {
    const auto add = [&, &label = checkpoint](Code code, const Key& key, const std::string& what) {
      problems.push_back({.code = code, .path = {key_text(key)}, .message = what, .entry = label});
    };
    for (const auto& [key, value] : weights) {
      if (!expected.contains(key)) {
        add(Code::unexpected, key, "is not in " + inputs.front().checkpoint);
      } else if (layout_of(value) != layout_of(expected.at(key))) {
        add(Code::wrong_shape, key,
            c10::str("is ", layout_of(value), ", but ", layout_of(expected.at(key)), " in ",
                     inputs.front().checkpoint));
      } else if (!info_of(value) && holds_tensor(value)) {
        add(Code::unsupported, key,
            "holds tensors of its own; name one dict of weights as the key");
      } else if (info_of(value) && info_of(value)->sparse) {
        add(Code::unsupported, key, "is sparse, and only dense tensors can be averaged");
      }
    }
    for (const auto& item : expected) {
      if (!weights.contains(item.first))
        add(Code::missing, item.first, "is missing, but " + inputs.front().checkpoint + " has it");
    }
  }
  if (!problems.empty()) throw Error("", std::move(problems));
}

bool is_counter(const Value& value) {
  const std::optional<TensorInfo> info = info_of(value);
  return info && info->numel() == 1 && c10::isIntegralType(info->dtype, /*includeBool=*/false);
}

Value fetched(const Value& value) {
  return info_of(value) ? Value(fetch_now(value, /*verify=*/true, 1)) : value;
}

}  // namespace

Map average_of(const std::vector<WeightsOf>& inputs, std::vector<std::string>& taken_from_last) {
  require_one_layout(inputs);
  const CheckedReads checked;
  DistinctTensors distinct;
  std::map<std::vector<std::size_t>, Value> by_terms;  // What all the inputs tie stays tied.
  Map means;
  for (const auto& [key, last] : inputs.back().weights) {
    if (!info_of(last) || is_counter(last)) {
      const Value kept = fetched(last);
      const auto differs = [&, &key = key](const WeightsOf& input) {
        return fetched(input.weights.at(key)) != kept;
      };
      if (std::ranges::any_of(inputs, differs)) taken_from_last.push_back(key_text(key));
      means.insert(key, kept);
      continue;
    }
    std::vector<Term> terms;
    std::vector<std::size_t> numbers;
    for (const WeightsOf& input : inputs) {
      terms.push_back({&input.checkpoint, checked.of(input.weights.at(key), input.checkpoint)});
      numbers.push_back(distinct.add(input.weights.at(key)).first);
    }
    const auto [mean, is_new] = by_terms.try_emplace(std::move(numbers));
    if (is_new) mean->second = mean_of(key_text(key), std::move(terms));
    means.insert(key, mean->second);
  }
  return means;
}

}  // namespace optstate::detail
