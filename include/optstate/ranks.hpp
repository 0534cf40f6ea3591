// The processes of a distributed run, and the parts of tensors that this one holds.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>  // For durations, without the formatting that <chrono> takes a second to parse.
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace c10d {
class Store;
}

namespace optstate {

class Keyed;

namespace detail {
struct Access;
struct Connection;
}  // namespace detail

/// Where a local tensor lies in a global one. It starts at `offsets`, and extends by its own sizes.
struct Shard {
  std::vector<std::int64_t> shape{};  ///< Of the global tensor.
  /// Empty, with an empty local tensor, on a rank that holds no part of it.
  std::vector<std::int64_t> offsets{};
  /// The global tensor's name in a module or an optimizer, if it differs from the local one's. Set
  /// it if one rank holds several shards of the same tensor.
  std::string name{};
};

/// Pass one as `ranks` in SaveOptions or LoadOptions. That call is then collective: every rank
/// makes it, in the same order among such calls, and all succeed or throw the same Error.
///
/// A copy shares the connection and has its own declarations. Not thread-safe.
class Ranks {
 public:
  static constexpr std::chrono::milliseconds kDefaultTimeout = std::chrono::minutes(10);

  /// Collective. Uses keys under `optstate/`. `timeout` is how long a rank waits for the others at
  /// any one point, so it must cover the slowest one's reading or writing.
  Ranks(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
        std::chrono::milliseconds timeout = kDefaultTimeout);

  /// Collective. Connects to the store that torchrun's environment variables name. If RANK is not
  /// set, the result is a single rank with no store.
  static Ranks from_environment(std::chrono::milliseconds timeout = kDefaultTimeout);

  /// A move copies too, so that no Ranks is left without a connection.
  Ranks(const Ranks&) = default;
  Ranks& operator=(const Ranks&) = default;

  int rank() const;
  int size() const;

  /// Declares that a tensor of any entry, with its optimizer state, is a shard of a larger tensor.
  /// The declaration keeps `local` alive. An undeclared tensor counts as whole on each rank that
  /// has it. Throws Error if the shard does not lie inside `shard.shape`.
  Ranks& declare(const at::Tensor& local, Shard shard);

 private:
  friend struct detail::Access;

  std::shared_ptr<detail::Connection> connection_;
  std::map<const void*, std::pair<at::Tensor, Shard>> shards_;
};

/// As format_tree() of the state, with each shard's box and global shape. Not collective.
std::string format_tree(const Keyed& optimizer, const Ranks& ranks);

}  // namespace optstate
