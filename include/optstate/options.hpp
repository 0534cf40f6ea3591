#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "optstate/dict.hpp"
#include "optstate/rename.hpp"
#include "optstate/value.hpp"

namespace optstate {

class Ranks;
class Storage;

enum class LoadMode : std::uint8_t {
  /// `in_place` for each tensor that already exists, `direct` for the others. Like `in_place`, it
  /// can fail with Code::partly_loaded.
  automatic,
  /// Reads the file once, into new tensors. Memory must hold the old and the new state together.
  direct,
  /// CPU tensors are views of a private mapping of the file, which lives as long as they do.
  /// One whose device, dtype or strides differ from the file's is transferred. Only for local
  /// files. A compressed one is read, with a warning.
  map,
  /// Verifies the file, then copies into the live tensors, whose addresses stay. If storage fails
  /// between the two passes, the Error has Code::partly_loaded. Unlike `automatic`, it refuses to
  /// replace live tensors that share memory where the file holds them apart.
  in_place,
};

enum class OptionPolicy : std::uint8_t { take_saved, keep_live, require_equal };

/// Gets the bytes done and in all, on the thread that runs the operation. Returning false cancels
/// the operation, unless a load is already overwriting live tensors. While the call waits for other
/// ranks or an earlier save, this gets its last counts again, or 0 of 1 if there were none.
using Progress = std::function<bool(std::uint64_t done, std::uint64_t total)>;

/// Draws a bar on stderr, if that is a terminal and the work takes long enough to need one. Each
/// result serves one call at a time. It is empty if optstate was built without `indicators`.
Progress progress_bar(std::string label);

/// This process in a mesh: the ranks that differ in some respect, such as the data that they read.
struct MeshRank {
  int rank = 0;
  int size = 1;
};

/// What becomes of state that belongs to one rank, when other ranks load it than saved it.
enum class OtherRanks : std::uint8_t { refuse, keep_live, first };
/// Gets each saved rank's state, in their order, and returns this rank's.
using Deal = std::function<Value(const std::vector<Value>& all_saved)>;

/// The defaults are strict: every name, group, shape and dtype must match.
struct LoadOptions {
  LoadMode mode = LoadMode::automatic;
  bool verify_payload = true;
  /// Checks and reports, but reads no tensor and changes nothing.
  bool dry_run = false;

  /// Live names that the file lacks keep what they have.
  bool allow_missing = false;
  /// Saved names that the target lacks are skipped.
  bool allow_unexpected = false;
  /// Parameters may be in other groups than they were saved in. A group takes each option on which
  /// its members' saved groups agree, and keeps its other options.
  bool allow_regrouping = false;
  /// Allows casts between floating-point dtypes, between complex ones, and from integers to int64.
  bool allow_casts = false;
  /// A value or buffer that differed between the saving ranks, such as a generator, normally loads
  /// only on the same ranks in the same mesh. With this, on any others, all get the first rank's.
  bool allow_first_rank_values = false;
  /// The live optimizer must have exactly the saved state fields, so a fresh one is refused.
  bool require_same_fields = false;

  /// By option: `.policies = {{"lr", OptionPolicy::keep_live}}`.
  Dict<OptionPolicy> policies{};
  OptionPolicy default_policy = OptionPolicy::take_saved;

  Renames renames{};

  /// Where to load from in a file that holds more: an entry's name, or a dotted path. Given
  /// to Checkpoint::add(), it is where that entry lies in the formats of other programs, also in a
  /// save, and "" is their top level.
  std::optional<std::string> key{};
  /// For a file with no parameter names: the names, in the order of its ids.
  std::vector<std::string> names{};
  /// For a file with no parameter names: match by order. Every shape is still checked.
  bool by_position = false;

  /// A cap on threads, the caller's included. Zero derives it from the CPU affinity and quota.
  /// In a Storage, it is the number of requests at a time, and zero means 8.
  int max_threads = 0;
  Progress progress{};

  /// Makes the load collective, and each rank takes its own shards of any file. Borrowed.
  const Ranks* ranks = nullptr;

  /// What to do, by name, with a parameter or buffer that was saved with another shape:
  /// - `take_saved` resizes the live tensor, whose values must then be part of this load;
  /// - `keep_live` loads the part that both shapes share. Further values stay as they are, and get
  ///   fresh optimizer state.
  ///
  /// A shard is never resized. A tensor of shape [0] always takes the saved shape.
  Dict<OptionPolicy> shape_policies{};
  OptionPolicy default_shape_policy = OptionPolicy::require_equal;

  /// Only for CheckpointDirectory::resume(): the step to load, in place of the newest.
  std::optional<std::int64_t> step{};
  /// Makes the path a name in this storage, in place of the local disk. Borrowed; see Storage.
  Storage* storage = nullptr;

  /// Entries that stay as they are, and that the file or the checkpoint may lack.
  std::vector<std::string> skip{};
  /// What the run depends on, the file does not hold, and differs on purpose. Each is an entry, or
  /// a name in one as the refusal gives it: `model/rotary.inv_freq`.
  std::vector<std::string> allow_changes{};

  /// These two are only for Checkpoint::add(). With `per`, the entry has one value for each rank of
  /// that mesh, which it gets back wherever the mesh has the same size. Saves record it.
  std::optional<MeshRank> per{};
  /// For a mesh of another size or, without `per`, for any other ranks.
  std::variant<std::monostate, OtherRanks, Deal> on_other_ranks{};
};

enum class FileFormat : std::uint8_t {
  /// By the extension: `.pt`, `.pth`, `.ckpt` or `.bin`, `.safetensors`, and optstate's own for any
  /// other.
  automatic,
  optstate,
  torch,
  safetensors,
  /// A directory for `torch.distributed.checkpoint`.
  dcp,
  /// One module's tensors, as the archive that libtorch's `torch::load` reads.
  libtorch,
};

struct SaveOptions {
  /// If false, groups and their options are left out, and a load keeps the live optimizer's.
  bool groups = true;
  int max_threads = 0;
  Progress progress{};

  /// Makes the save collective, and the path a directory with a file for each rank. Borrowed until
  /// the call returns, also by a background save.
  const Ranks* ranks = nullptr;

  /// With `ranks`, it is optstate's own or dcp. A CheckpointDirectory takes only the first.
  FileFormat format = FileFormat::automatic;

  /// Where ranks hold replicas that must be equal and are not, as can happen under tensor
  /// parallelism, this saves the first rank's. Rank 0 then names them on stderr.
  bool allow_replica_drift = false;

  /// Makes a background save return before it has copied the optimizers' state and parameters. All
  /// other tensors are copied first. Keyed::step(), Optimizer::step() and loads wait for the copy.
  /// So does any operator that writes to those tensors. A write by a replayed graph or a custom
  /// kernel fails the save, but one through a raw pointer to CPU memory goes unnoticed.
  bool overlap = false;

  /// The number by which DirectoryOptions::keep_best ranks this checkpoint; lower is better. Only
  /// optstate's own format can store it. NaN means no score. With ranks, rank 0's score is used.
  std::optional<double> score{};
  /// Makes the path a name in this storage, in place of the local disk. Borrowed; see Storage.
  Storage* storage = nullptr;

  /// Compresses the tensors without loss. Only for optstate's own format.
  bool compress = false;
};

}  // namespace optstate
