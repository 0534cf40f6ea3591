#include "libtorch/samplers.hpp"

#include <c10/util/Type.h>
#include <torch/data/samplers/distributed.h>
#include <torch/data/samplers/sequential.h>
#include <torch/data/samplers/stream.h>
#include <torch/serialize/archive.h>

#include "optstate/detail/capture.hpp"
#include "pipeline/load/staging.hpp"

namespace optstate::detail {

namespace samplers = torch::data::samplers;

// An explicit instantiation may name a private member.
std::size_t samples_of(const samplers::SequentialSampler& sampler);
std::size_t samples_of(const samplers::StreamSampler& sampler);
template <class Class, std::size_t Class::* Size>
struct SamplesAccess {
  friend std::size_t samples_of(const Class& sampler) { return sampler.*Size; }
};
template struct SamplesAccess<samplers::SequentialSampler, &samplers::SequentialSampler::size_>;
template struct SamplesAccess<samplers::StreamSampler, &samplers::StreamSampler::epoch_size_>;

namespace {

constexpr const char* kShareKey = "optstate_share";
constexpr const char* kSamplesKey = "optstate_samples";

// Derived classes may name a protected member, and the pointer then works on any such sampler.
struct ShareAccess : samplers::DistributedSampler<> {
  static std::string share_of(const DistributedSampler& sampler) {
    return c10::str("rank ", sampler.*&ShareAccess::rank_, " of ",
                    sampler.*&ShareAccess::num_replicas_, " over ",
                    counted(sampler.*&ShareAccess::size_, "sample"),
                    sampler.*&ShareAccess::allow_duplicates_ ? "" : " without duplicates");
  }
};

std::optional<std::int64_t> samples_in(const Map& archive) {
  if (const Value* const size = archive.find(kSamplesKey)) return size->as<std::int64_t>();
  const Value* const order = archive.find("indices");
  return order != nullptr && info_of(*order) ? std::optional(info_of(*order)->numel())
                                             : std::nullopt;
}

// A file of torch::save has only the sampler's own keys.
Map own_keys_of(Map archive) {
  archive.erase(kShareKey);
  archive.erase(kSamplesKey);
  return archive;
}

}  // namespace

void describe_sampler(const samplers::Sampler<>* sampler,
                      torch::serialize::OutputArchive& archive) {
  if (const auto* shared = dynamic_cast<const samplers::DistributedSampler<>*>(sampler))
    archive.write(kShareKey, c10::IValue(ShareAccess::share_of(*shared)));
  if (const auto* sequential = dynamic_cast<const samplers::SequentialSampler*>(sampler))
    archive.write(kSamplesKey, c10::IValue(static_cast<std::int64_t>(samples_of(*sequential))));
}

void describe_sampler(const samplers::Sampler<samplers::BatchSize>* sampler,
                      torch::serialize::OutputArchive& archive) {
  if (const auto* stream = dynamic_cast<const samplers::StreamSampler*>(sampler))
    archive.write(kSamplesKey, c10::IValue(static_cast<std::int64_t>(samples_of(*stream))));
}

void require_same_sampler(const std::type_info& type, const Map& saved, const Map& live,
                          const Stage& here) {
  if (c10::demangle(type.name()).starts_with("torch::data::samplers::")) {
    const Map own = own_keys_of(live);
    std::vector<std::string_view> names;
    for (const auto& item : own) names.push_back(item.first.name());
    here.fields(own_keys_of(saved), names);
  } else if (!live.contains(kShareKey) && !live.contains(kSamplesKey)) {
    return;
  }
  // The position is one in the order of all ranks' samples, so no option can allow this.
  const Value* const share = saved.find(kShareKey);
  if (share != nullptr && live.contains(kShareKey) && *share != live.at(kShareKey)) {
    here.load().add(mismatch(Code::bad_value, here.path(), "was saved for",
                             share->as<std::string>(), live.at(kShareKey).as<std::string>()));
  }
  const std::optional<std::int64_t> found = samples_in(saved);
  const std::optional<std::int64_t> wanted = samples_in(live);
  if (!found || !wanted || *found == *wanted) return;
  Problem change = mismatch(Code::wrong_shape, here.path(), "was saved for",
                            counted(*found, "sample"), std::to_string(*wanted));
  // A RandomSampler takes the saved size. Another's position could lie past its own end.
  if (*found > *wanted && live.contains(kSamplesKey)) return here.load().add(std::move(change));
  here.load().refuse_change(std::move(change));
}

}  // namespace optstate::detail
