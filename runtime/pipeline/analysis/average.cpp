#include "pipeline/analysis/average.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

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
bool are_finite(std::span<const Sum> whole_lanes) {
  std::array<Sum, kLanes> zeros{};
  for (std::size_t at = 0; at < whole_lanes.size(); at += kLanes) {
#pragma GCC unroll 4
    for (std::size_t lane = 0; lane < kLanes; ++lane) zeros[lane] += 0 * whole_lanes[at + lane];
  }
  return zeros == std::array<Sum, kLanes>{};
}

// What one thread needs for a chunk.
struct Workspace {
  Streams none;
  Ring ring{none, /*is_busy=*/true};
  std::tuple<std::vector<double>, std::vector<long double>> sums;
};

// Fresh pages for each chunk would cost more than its sums.
class Workspaces {
 public:
  std::unique_ptr<Workspace> take() {
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) return std::make_unique<Workspace>();
    std::unique_ptr<Workspace> last = std::move(idle_.back());
    idle_.pop_back();
    return last;
  }
  void give_back(std::unique_ptr<Workspace> workspace) {
    const std::scoped_lock lock(mutex_);
    idle_.push_back(std::move(workspace));
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Workspace>> idle_;
};

// Those that have a NaN, or else an infinity that another lacks.
template <class T, class Sum>
std::vector<std::size_t> non_finite_inputs(std::size_t inputs, const Runs& run_of,
                                           std::span<const Sum> sums) {
  std::vector<std::size_t> with_nan;
  std::vector<std::size_t> with_infinity;
  bool is_one_mask = true;
  for (std::size_t input = 0; input < inputs; ++input) {
    const auto* const numbers = reinterpret_cast<const T*>(run_of(input).data());
    for (std::size_t i = 0; i < sums.size(); ++i) {
      if (std::isfinite(sums[i])) continue;
      const auto number = static_cast<Sum>(numbers[i]);
      is_one_mask = is_one_mask && number == sums[i];
      std::vector<std::size_t>& kind = std::isnan(number) ? with_nan : with_infinity;
      if (!std::isfinite(number) && (kind.empty() || kind.back() != input)) kind.push_back(input);
    }
  }
  if (is_one_mask) return {};
  return with_nan.empty() ? with_infinity : with_nan;
}

// Returns the inputs that spoil it.
template <class T, class Sum = double>
std::vector<std::size_t> write_mean(std::size_t inputs, const Runs& run_of,
                                    std::span<std::byte> out, Workspace& workspace) {
  const std::size_t count = out.size() / sizeof(T);
  auto& storage = std::get<std::vector<Sum>>(workspace.sums);
  storage.resize(round_up(count, kLanes));
  Sum* const sums = storage.data();
  std::fill(sums + count, sums + storage.size(), 0);
  for (std::size_t input = 0; input < inputs; ++input) {
    const auto* const numbers = reinterpret_cast<const T*>(run_of(input).data());
    input == 0 ? in_lanes(count, [=](std::size_t i) { sums[i] = static_cast<Sum>(numbers[i]); })
               : in_lanes(count, [=](std::size_t i) { sums[i] += static_cast<Sum>(numbers[i]); });
  }
  const auto divisor = static_cast<Sum>(inputs);
  const std::span<std::byte> aligned = workspace.ring.buffer(out.size());  // Unlike `out`.
  in_lanes(count, [=, means = reinterpret_cast<T*>(aligned.data())](std::size_t i) {
    means[i] = static_cast<T>(sums[i] / divisor);
  });
  std::ranges::copy(aligned, out.begin());
  if (vectorized([&] { return are_finite<Sum>(storage); })) return {};
  return non_finite_inputs<T, Sum>(inputs, run_of, {sums, count});
}

struct Term {
  const std::string* checkpoint;
  Value tensor;
};

// The bytes of one mean, dense and in the first term's order of dimensions.
class MeanInput final : public Input {
 public:
  MeanInput(std::string name, std::vector<Term> terms, std::shared_ptr<Workspaces> workspaces)
      : name_(std::move(name)),
        terms_(std::move(terms)),
        workspaces_(std::move(workspaces)),
        layout_(extent_of(terms_.front().tensor, /*row_major=*/false)),
        dtype_(info_of(terms_.front().tensor)->dtype) {}

  const Dims& strides() const { return layout_.strides; }
  std::uint64_t size() const override { return layout_.size; }

  void read_with(Cache /*cache*/, std::uint64_t offset, std::span<std::byte> out) const override {
    std::unique_ptr<Workspace> workspace = workspaces_->take();
    for (std::size_t at = 0; at < out.size(); at += kChunkBytes)
      read_chunk(offset + at, out.subspan(at, std::min<std::size_t>(kChunkBytes, out.size() - at)),
                 *workspace);
    workspaces_->give_back(std::move(workspace));
  }

 private:
  void read_chunk(std::uint64_t offset, std::span<std::byte> out, Workspace& space) const {
    const Runs run_of = [&](std::size_t input) {
      const std::span<std::byte> buffer = space.ring.buffer(out.size());
      read_run(terms_[input].tensor, {name_}, {dtype_, layout_.strides}, offset, buffer,
               space.ring);
      return buffer;
    };
    const std::size_t inputs = terms_.size();
    std::vector<std::size_t> bad;
    switch (c10::toRealValueType(dtype_)) {
      case at::kHalf: bad = write_mean<at::Half>(inputs, run_of, out, space); break;
      case at::kBFloat16: bad = write_mean<at::BFloat16>(inputs, run_of, out, space); break;
      case at::kFloat: bad = write_mean<float>(inputs, run_of, out, space); break;
      case at::kDouble: bad = write_mean<double, long double>(inputs, run_of, out, space); break;
      default: read_common(run_of, out);
    }
    if (bad.empty()) return;
    std::vector<std::string> names(bad.size());
    std::ranges::transform(bad, names.begin(),
                           [&](std::size_t i) { return *terms_[i].checkpoint; });
    raise({.code = Code::bad_value,
           .path = {name_},
           .message = c10::str("is not finite in ", c10::Join(", ", names), "; leave ",
                               bad.size() == 1 ? "that one" : "those", " out")});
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
  std::shared_ptr<Workspaces> workspaces_;
  Extent layout_;
  at::ScalarType dtype_;
};

Value mean_of(const std::string& name, std::vector<Term> terms,
              std::shared_ptr<Workspaces> workspaces) {
  const TensorInfo info = *info_of(terms.front().tensor);
  auto mean = std::make_shared<StoredTensor>(StoredTensor{info.dtype, {}, Dims(info.shape)});
  const auto input = std::make_shared<MeanInput>(name, std::move(terms), std::move(workspaces));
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
  if (!problems.empty())
    throw Error("", std::move(problems),
                "give checkpoints of one model, or name the part that they share as the key");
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
  const auto workspaces = std::make_shared<Workspaces>();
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
    if (is_new) mean->second = mean_of(key_text(key), std::move(terms), workspaces);
    means.insert(key, mean->second);
  }
  return means;
}

}  // namespace optstate::detail
