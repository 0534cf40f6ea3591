#include "sharding/export.hpp"

#include "device/image.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "sharding/export_plan.hpp"
#include "sharding/fingerprint.hpp"
#include "sharding/sharded_save.hpp"
#include "state/interruption.hpp"
#include "state/pieces.hpp"

namespace optstate::detail {
namespace {

class Exporter {
 public:
  Exporter(const Location& directory, const ExportSettings& settings, Collective& collective)
      : directory_(directory),
        settings_(settings),
        collective_(collective),
        folder_(directory, settings) {}

  Exporter(const Exporter&) = delete;
  Exporter& operator=(const Exporter&) = delete;
  ~Exporter() { remove_scratch(); }

  Problems run(const std::vector<HeldWeight>& held) {
    own_ = own_weights(directory_, held, settings_);
    plan();
    hand_over();
    collective_.agree();
    if (!orders_.is_single) write_shards();
    if (collective_.rank() == 0 && orders_.is_single) {
      folder_.commit_single([&] { write(orders_.files.at(0)); });
    } else if (collective_.rank() == 0) {
      folder_.commit_shards(plan_.files(), plan_.total_bytes());
    }
    collective_.agree();
    return std::move(drifted_);
  }

 private:
  void plan() {
    std::vector<Entry> shared;
    for (const std::int64_t position : collective_.exchange(
             own_.offer, [&](const auto& inbox) { return plan_.take_offers(inbox); }))
      shared.emplace_back(own_.tensors.at(position));
    const CompareWeights request{fingerprints(std::move(shared), settings_.max_threads)};
    orders_ = collective_.exchange(request, [&](const auto& inbox) {
      ExportPlan::Drift drift = plan_.compare(inbox);
      if (!drift.of_others.empty() && !settings_.allow_replica_drift)
        throw Error("", drift.of_others, kDriftHint);
      drifted_ = std::move(drift.of_others);
      drifted_.insert(drifted_.end(), drift.of_buffers.begin(), drift.of_buffers.end());
      const std::size_t count = plan_.cut_into_files(settings_.max_shard_size);
      return plan_.orders(folder_.begin(count), random_suffix());
    });
  }

  // Progress runs on from one file to the next.
  void as_one_pass(std::uint64_t bytes, const std::function<void(const WorkOptions&)>& action) {
    WorkOptions work{.max_threads = settings_.max_threads};
    if (settings_.progress)
      work.progress = [&](std::uint64_t done, std::uint64_t /*of_file*/) {
        return settings_.progress(done_ + done, total_);
      };
    action(work);
    done_ += bytes;
  }

  static std::uint64_t bytes_in(const PlannedFile& file) {
    std::uint64_t bytes = 0;
    for (const PlannedWeight& weight : file.weights)
      bytes += TensorInfo{static_cast<at::ScalarType>(weight.dtype), weight.shape}.bytes();
    return bytes;
  }

  Location scratch() const {
    return directory_.part(scratch_name(collective_.rank(), orders_.id), FileRole::scratch);
  }

  void remove_scratch() noexcept {
    try {
      if (!std::exchange(orders_.handed_over, {}).empty()) scratch().remove();
    } catch (const Interrupted&) {
      put_off_interruption();
    } catch (...) {  // NOLINT(bugprone-empty-catch): the next export tries again.
    }
  }

  void hand_over() {
    Image image;
    for (std::size_t i = 0; i + 1 < orders_.handed_over.size(); i += 2) {
      const std::int64_t position = orders_.handed_over[i];
      const auto dtype = static_cast<at::ScalarType>(own_.offer.parts.at(position).dtype);
      image.extents.emplace_back(extent_of(own_.tensors[position], /*row_major=*/true, dtype))
          .offset = orders_.handed_over[i + 1];
    }
    image.cut_evenly();
    total_ = image.size();
    for (const PlannedFile& file : orders_.files) total_ += bytes_in(file);
    if (image.extents.empty()) return;
    as_one_pass(image.size(), [&](const WorkOptions& work) {
      scratch().replace(image.size(), [&](Output& file) {
        render(image, bound_for(file, Bound::by_cpu), work,
               [&](std::size_t i, auto bytes) { file.write(image.chunks[i].offset, bytes); });
      });
    });
  }

  Stored handed_over(const WeightSource& source, at::ScalarType dtype) {
    const std::string name = scratch_name(source.rank, orders_.id);
    std::shared_ptr<Input>& file = opened_[name];
    if (!file && !(directory_ / name).is_taken())
      fail(Code::io, "rank ", collective_.rank(), " cannot see the file of rank ", source.rank,
           "; all ranks must export to a folder that they share");
    if (!file) file = directory_.open_part(name, pool_);
    const c10::DimVector sizes = box_at(source.place).sizes;
    const Block block{static_cast<std::uint64_t>(source.at), TensorInfo{dtype, sizes}.bytes()};
    if (block.end() > file->size()) fail(Code::io, name, " is shorter than it was written");
    return std::make_shared<StoredTensor>(
        StoredTensor{dtype,
                     {},
                     Dims(sizes),
                     Dims(row_major_strides(sizes)),
                     std::make_shared<Payload>(Payload{file, Checksum::none, {block}}),
                     block.offset});
  }

  void write(const PlannedFile& file) {
    std::vector<PlainTensor> tensors;
    for (const PlannedWeight& weight : file.weights) {
      const auto dtype = static_cast<at::ScalarType>(weight.dtype);
      std::vector<Value> parts;
      for (const WeightSource& source : weight.sources)
        parts.push_back(source.is_handed_over ? handed_over(source, dtype)
                                              : own_.tensors.at(source.at));
      if (!is_cut_by_rows(weight)) {
        std::vector<Piece> pieces;
        for (std::size_t i = 0; i < parts.size(); ++i)
          pieces.push_back(
              {box_at(weight.sources[i].place), [part = parts[i].as<Stored>()] { return part; }});
        parts = {assemble(dtype, weight.shape, std::move(pieces))};
      }
      tensors.push_back({weight.name, dtype, weight.shape, std::move(parts)});
    }
    as_one_pass(bytes_in(file), [&](const WorkOptions& work) {
      write_plain_safetensors(directory_.part(file.name), std::move(tensors), work);
    });
  }

  void write_shards() {
    try {
      for (const PlannedFile& file : orders_.files) write(file);
      opened_ = {};
      pool_.reset();
      collective_.agree();
    } catch (...) {
      // Unless the round's outcome is unknown, it has failed or will, and no index names the files.
      for (const PlannedFile& file : orders_.files) {
        if (!collective_.is_cut_off()) quietly([&] { (directory_ / file.name).remove(); });
      }
      throw;
    }
    remove_scratch();
  }

  const Location& directory_;
  const ExportSettings& settings_;
  Collective& collective_;
  OwnWeights own_;
  CompareWeights::Reply orders_;
  std::shared_ptr<OpenFiles> pool_ = std::make_shared<OpenFiles>();
  Dict<std::shared_ptr<Input>> opened_;
  std::uint64_t done_ = 0;
  std::uint64_t total_ = 0;
  // On rank 0.
  ExportPlan plan_;
  WeightsFolder folder_;
  Problems drifted_;
};

}  // namespace

Problems export_weights(const Location& directory, const std::vector<HeldWeight>& held,
                        const ExportSettings& settings, Collective& collective) {
  return Exporter(directory, settings, collective).run(held);
}

}  // namespace optstate::detail
