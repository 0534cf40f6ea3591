#include "optstate/checkpoint_directory.hpp"

#include "optstate/checkpoint.hpp"
#include "optstate/detail/access.hpp"
#include "pipeline/rotation/rotation.hpp"
#include "state/failure.hpp"

namespace optstate {
namespace {

detail::Rotation& in_use(const std::unique_ptr<detail::Rotation>& rotation) {
  if (rotation == nullptr)
    detail::fail(Code::usage, "the CheckpointDirectory was moved from or closed; open it again");
  return *rotation;
}

}  // namespace

CheckpointDirectory::CheckpointDirectory(const std::filesystem::path& path,
                                         const DirectoryOptions& options)
    : rotation_(std::make_unique<detail::Rotation>(path, options, [&](const std::string&) {
        return std::shared_ptr<c10d::Backend>(std::shared_ptr<void>(), options.backend);
      })) {}
CheckpointDirectory::CheckpointDirectory(CheckpointDirectory&& other) noexcept = default;
CheckpointDirectory& CheckpointDirectory::operator=(CheckpointDirectory&& other) noexcept = default;
CheckpointDirectory::~CheckpointDirectory() = default;

Resumed CheckpointDirectory::resume(Checkpoint& checkpoint, const LoadOptions& options) {
  return in_use(rotation_).resume(detail::Access::run(checkpoint), options);
}

SaveReport CheckpointDirectory::save(std::int64_t step, const Checkpoint& checkpoint,
                                     const SaveOptions& options) {
  return in_use(rotation_).save(step, detail::Access::run(checkpoint), options,
                                /*in_background=*/false);
}

void CheckpointDirectory::save_async(std::int64_t step, const Checkpoint& checkpoint,
                                     const SaveOptions& options) {
  in_use(rotation_).save(step, detail::Access::run(checkpoint), options, /*in_background=*/true);
}

void CheckpointDirectory::remove(std::int64_t step) { in_use(rotation_).remove(step); }

void CheckpointDirectory::wait() { in_use(rotation_).wait(); }

void CheckpointDirectory::close() {
  if (const std::unique_ptr<detail::Rotation> closing = std::move(rotation_)) closing->close();
}

bool CheckpointDirectory::due(std::int64_t step) { return in_use(rotation_).due(step); }

bool CheckpointDirectory::preempted() const { return in_use(rotation_).is_preempted(); }

SaveTotals CheckpointDirectory::totals() const { return in_use(rotation_).totals(); }

std::vector<std::int64_t> CheckpointDirectory::steps() const { return in_use(rotation_).steps(); }

std::map<std::int64_t, double> CheckpointDirectory::scores() const {
  return in_use(rotation_).scores();
}

std::filesystem::path CheckpointDirectory::path_of(std::int64_t step) const {
  return in_use(rotation_).path_of(step);
}

}  // namespace optstate
