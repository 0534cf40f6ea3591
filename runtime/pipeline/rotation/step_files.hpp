// The files of the checkpoints in one directory. Thread-safe.
#pragma once

#include <mutex>
#include <optional>
#include <set>

#include "sharding/messages.hpp"
#include "storage/location.hpp"

namespace optstate::detail {

class StepFiles {
 public:
  explicit StepFiles(Location directory) : directory_(std::move(directory)) {}

  /// Creates and locks the directory, and removes temporary files.
  void become_writer();
  bool is_writer() const { return is_writer_; }

  const Location& directory() const { return directory_; }
  /// By the latest listing that was made or adopted.
  Generation current(std::int64_t step) const;
  Location place_of(std::int64_t step) const { return place_of(current(step)); }
  Location place_of(const Generation& generation) const;

  /// True of one moment, also beside a writer.
  Listing list();
  void adopt(const Listing& listing);
  /// The first from `wanted` on whose name neither a checkpoint nor a marker has.
  Generation first_free(Generation wanted) const;

  /// It need not exist yet.
  void set_aside(const Generation& generation) const;
  void bring_back(const Generation& generation) const;
  /// Its marker stays.
  void remove(const Generation& generation);

 private:
  Listing list_once();
  bool has_manifest(const Generation& generation);
  Location marker_of(const Generation& generation) const;

  Location directory_;
  bool is_writer_ = false;
  std::shared_ptr<void> lock_;
  mutable std::mutex mutex_;
  std::vector<Generation> current_;
  std::set<Generation> with_manifest_;  // So that each save need not ask a store again.
};

/// Whether the listing has it in any form.
bool is_listed(const Generation& generation, const Listing& listing);
/// The step's checkpoint, or the next that it will get.
Generation current_in(const Listing& listing, std::int64_t step);
/// What a resume that names the step loads.
std::optional<Generation> named_in(const Listing& listing, std::int64_t step);

}  // namespace optstate::detail
