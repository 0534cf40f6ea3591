#include "sharding/export_plan.hpp"

#include "state/tensor_info.hpp"
#include "storage/posix/file.hpp"

namespace optstate::detail {
namespace {

enum HolderExtra : std::uint8_t { kHolder, kPosition, kHolderExtras };
using SameBox = std::span<const std::size_t>;

std::uint64_t bytes_of_part(const WeightPart& part, at::IntArrayRef sizes) {
  return TensorInfo{static_cast<at::ScalarType>(part.dtype), sizes}.bytes();
}

std::string part_text(const WeightPart& part) {
  return dtype_name(static_cast<at::ScalarType>(part.dtype)) + shape_text(part.shape);
}

}  // namespace

Box box_at(at::IntArrayRef place) {
  const std::size_t dims = place.size() / 2;
  return {c10::DimVector(place.slice(0, dims)), c10::DimVector(place.slice(dims))};
}

std::vector<OfferWeights::Reply> ExportPlan::take_offers(const Inbox<OfferWeights>& inbox) {
  const std::string directory = inbox.from(0).directory;
  Problems problems;
  for (int rank = 0; rank < inbox.size(); ++rank) {
    const OfferWeights offer = inbox.from(rank);
    if (offer.directory != directory)
      fail(Code::usage, "rank 0 exports to '", directory, "', but rank ", rank, " to '",
           offer.directory, "'");
    for (std::int64_t position = 0; const WeightPart& part : offer.parts) {
      if (!weights_.contains(part.name))
        weights_.insert(part.name, {part, rank, BoxRows(part.shape.size(), kHolderExtras)});
      Weight& weight = weights_.at(part.name);
      if (part.dtype != weight.first.dtype || part.shape != weight.first.shape) {
        raise({.code = part.dtype != weight.first.dtype ? Code::wrong_dtype : Code::wrong_shape,
               .path = {part.name},
               .message = c10::str("is ", part_text(weight.first), " on rank ", weight.first_rank,
                                   ", but ", part_text(part), " on rank ", rank)});
      }
      weight.holders.add(part.place, {rank, position++});
    }
  }
  if (weights_.empty()) fail(Code::missing, "it has no tensors");
  shared_.resize(inbox.size());
  for (const auto& [name, weight] : weights_) {
    const BoxRows& rows = weight.holders;
    if (const auto fault = rows.tiling_fault_in(weight.first.shape))
      problems.push_back(
          {.code = Code::wrong_shape, .path = {name}, .message = "its shards have " + *fault});
    rows.for_each_box([&](SameBox same) {
      for (const std::size_t row : same.size() > 1 ? same : SameBox())
        shared_[rows.extra(row, kHolder)].push_back(rows.extra(row, kPosition));
    });
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  return shared_;
}

// The fingerprints come in the order in which take_offers() asked for them.
ExportPlan::Drift ExportPlan::compare(const Inbox<CompareWeights>& inbox) {
  std::vector<Numbers> fingerprints;
  for (int rank = 0; rank < inbox.size(); ++rank)
    fingerprints.push_back(inbox.from(rank).fingerprints);
  std::vector<std::size_t> taken(inbox.size());
  Drift drift;
  for (auto& [name, weight] : weights_) {
    weight.holders.for_each_box([&](SameBox same) {
      std::optional<std::int64_t> first;
      for (const std::size_t row : same.size() > 1 ? same : SameBox()) {
        const std::int64_t rank = weight.holders.extra(row, kHolder);
        const std::int64_t own = fingerprints[rank].at(taken[rank]++);
        first = first.value_or(own);
        if (own == *first || std::exchange(weight.has_drifted, true)) continue;
        (weight.first.is_buffer ? drift.of_buffers : drift.of_others)
            .push_back(
                {.code = Code::ambiguous,
                 .path = {name},
                 .message = c10::str("differs between ranks ",
                                     weight.holders.extra(same[0], kHolder), " and ", rank)});
      }
    });
  }
  return drift;
}

std::size_t ExportPlan::cut_into_files(std::uint64_t most_bytes) {
  for (auto& [name, weight] : weights_) {
    const std::uint64_t bytes = bytes_of_part(weight.first, weight.first.shape);
    if (file_bytes_.empty() ||
        (bytes > 0 && file_bytes_.back() > 0 && file_bytes_.back() + bytes > most_bytes))
      file_bytes_.push_back(0);
    weight.file = file_bytes_.size() - 1;
    file_bytes_.back() += bytes;
    total_bytes_ += bytes;
  }
  return file_bytes_.size();
}

class ExportPlan::Dealer {
 public:
  Dealer(std::size_t rank_count, const CompareWeights::Reply& common)
      : replies(rank_count, common), written_(rank_count), scratch_(rank_count) {}

  // The least busy rank writes it. Of several, that which holds most of it, as a stage would.
  void deal(const std::string& name, std::uint64_t bytes, std::span<const Weight* const> weights) {
    std::vector<std::int64_t> held(replies.size());
    for (const Weight* const weight : weights) {
      for (std::size_t row = 0; row < weight->holders.size(); ++row)
        held[weight->holders.extra(row, kHolder)] += weight->holders.box(row).numel();
    }
    std::size_t writer = 0;
    for (std::size_t rank = 1; rank < replies.size() && !replies[0].is_single; ++rank) {
      if (std::pair(written_[rank], -held[rank]) < std::pair(written_[writer], -held[writer]))
        writer = rank;
    }
    written_[writer] += bytes;
    PlannedFile file{name};
    for (const Weight* const weight : weights)
      file.weights.push_back(planned(*weight, static_cast<std::int64_t>(writer)));
    replies[writer].files.push_back(std::move(file));
  }

  std::vector<CompareWeights::Reply> replies;

 private:
  // A writer takes whole rows from its own memory. Other boxes are joined from the scratch files.
  PlannedWeight planned(const Weight& weight, std::int64_t writer) {
    const BoxRows& rows = weight.holders;
    const WeightPart& whole = weight.first;
    PlannedWeight out{whole.name, whole.dtype, whole.shape};
    rows.for_each_box([&](SameBox same) {
      const Box box = rows.box(same[0]);
      if (box.numel() == 0) return;
      const auto cost = [&](std::size_t row) {
        const std::int64_t rank = rows.extra(row, kHolder);
        return rank == writer ? 0 : 1 + scratch_[rank];
      };
      const std::size_t row = weight.has_drifted ? same[0] : std::ranges::min(same, {}, cost);
      out.sources.push_back({.place = {rows.place(row).begin(), rows.place(row).end()},
                             .rank = rows.extra(row, kHolder),
                             .at = rows.extra(row, kPosition)});
    });
    const bool has_rows = is_cut_by_rows(out);
    for (WeightSource& source : out.sources) {
      source.is_handed_over = source.rank != writer || !has_rows;
      if (!source.is_handed_over) continue;
      std::uint64_t& end = scratch_[source.rank];
      Numbers& handed_over = replies[source.rank].handed_over;
      handed_over.push_back(std::exchange(source.at, static_cast<std::int64_t>(end)));
      handed_over.push_back(source.at);
      end = round_up(end + bytes_of_part(whole, box_at(source.place).sizes), 64);
    }
    return out;
  }

  std::vector<std::uint64_t> written_;
  std::vector<std::uint64_t> scratch_;
};

std::vector<CompareWeights::Reply> ExportPlan::orders(const std::vector<std::string>& file_names,
                                                      const std::string& id) {
  std::vector<std::vector<const Weight*>> by_file(file_names.size());
  for (const auto& [name, weight] : weights_) {
    by_file[weight.file].push_back(&weight);
    files_.insert(name, file_names[weight.file]);
  }
  Dealer dealer(shared_.size(), {id, by_file.size() == 1});
  for (std::size_t i = 0; i < by_file.size(); ++i)
    dealer.deal(file_names[i], file_bytes_[i], by_file[i]);
  return std::move(dealer.replies);
}

bool is_cut_by_rows(const PlannedWeight& weight) {
  return std::ranges::all_of(weight.sources, [&](const WeightSource& source) {
    return weight.shape.empty() || at::IntArrayRef(box_at(source.place).sizes).slice(1) ==
                                       at::IntArrayRef(weight.shape).slice(1);
  });
}

}  // namespace optstate::detail
