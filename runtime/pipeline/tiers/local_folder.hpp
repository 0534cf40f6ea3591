// One rank's view of the local tier: its node's folder, and through that the other nodes'.
#pragma once

#include <functional>

#include "pipeline/rotation/rotation.hpp"
#include "pipeline/tiers/messages.hpp"
#include "pipeline/tiers/nodes.hpp"
#include "pipeline/tiers/peers.hpp"
#include "pipeline/tiers/reused_files.hpp"

namespace optstate::detail {

/// As a Volume it is the disk, except that it reuses ranks' files, and asks a rank for a file of
/// that rank which this node lacks. Thread-safe.
class LocalFolder final : public Volume {
 public:
  /// Collective. Creates and locks the folder.
  LocalFolder(const std::filesystem::path& root, const Ranks* ranks, const std::string& word,
              std::optional<std::int64_t> wanted_replicas, const Connect& connect);

  const Location& root() const { return root_; }
  const NodeMap& nodes() const { return nodes_; }
  int replicas() const { return replicas_; }
  /// On the disk, and in this volume.
  Location place_of(const LocalStep& step) const { return root_ / step.name(); }
  Location shared_place_of(const LocalStep& step) { return {place_of(step).path(), this}; }
  /// The steps that a save has committed here, even if they were found damaged since.
  std::vector<LocalStep> committed() const;
  /// Empty if this node lacks the step.
  std::vector<std::string> files_of(const LocalStep& step) const;

  /// Unless this node has the file, gets it from the first of these ranks whose copy verifies.
  void fetch(const LocalStep& step, const std::string& name, const Numbers& holders);
  /// Fetches those that this rank holds for other nodes.
  void fetch_replicas(const LocalStep& step, const std::string& id);
  /// If the file does not verify, it gets another name, and this returns false.
  bool check(const LocalStep& step, const std::string& name) const;

  // In sweep.cpp.
  Pin pin(LocalStep step);
  /// Turns this rank's files of steps that have no pin into spares, or removes them. Of two or
  /// more such steps, one that `may_stay` does, so that a pin now and then costs no new file.
  void sweep(const std::function<bool(const LocalStep&)>& may_stay);
  /// Whether one more step like this one would fit.
  bool has_room_for(const LocalStep& like) const;
  /// On a node's leader.
  void remove_step(const LocalStep& step) const;

  std::shared_ptr<Source> open(const std::string& name) override { return disk_->open(name); }
  std::unique_ptr<Sink> create(const std::string& name, std::uint64_t size) override {
    return output(name, size, Sized::exactly, FileRole::whole);
  }
  std::vector<std::string> list(const std::string& name) override { return disk_->list(name); }
  void remove(const std::string& name) override { disk_->remove(name); }
  Traits traits() const override { return {.is_cheap_to_ask = true, .fails_for_good = true}; }
  std::string identity(const Name& name) override { return name; }
  std::optional<std::uint64_t> file_size(const Name& name) override {
    return disk_->file_size(name);
  }
  std::shared_ptr<Input> input(const Name& name) override { return disk_->input(name); }
  std::shared_ptr<Input> input_if_there(const Name& name,
                                        const std::shared_ptr<OpenFiles>& pool) override;
  std::unique_ptr<Output> output(const Name& name, std::uint64_t size, Sized sized,
                                 FileRole role) override;
  void make_directory(const Name& name) override;
  void require_present() const;

 private:
  std::vector<LocalStep> steps() const;
  Location spare_of(int origin) const;
  bool holds(int origin) const;

  std::shared_ptr<Volume> disk_ = volume_of(nullptr);
  Location root_;
  NodeMap nodes_;
  int replicas_;
  std::vector<int> replicated_;  // The ranks whose replicas this one holds.
  std::shared_ptr<void> lock_;
  std::optional<Peers> peers_;
  ReusedFiles reused_;
  std::vector<std::weak_ptr<const LocalStep>> pins_;  // Only the caller's thread uses it.
};

}  // namespace optstate::detail
