#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "optstate/path.hpp"

namespace optstate {

/// docs/reference/errors.md gives the causes and the cure of each.
enum class Code : std::uint8_t {
  io,               ///< The operating system or the device refused.
  bad_format,       ///< Not a file that this version can read.
  damaged,          ///< Truncated, or a checksum differs.
  limit,            ///< Past a cap in docs/reference/guarantees.md.
  wrong_optimizer,  ///< State of another kind of optimizer.
  wrong_version,    ///< A newer version, or an older one with no migration.
  missing,          ///< The target has a name or field that the source lacks.
  unexpected,       ///< The source has a name or field that the target lacks.
  ambiguous,        ///< Two things claim one name, or one name could mean two things.
  wrong_groups,     ///< Parameters are grouped or ordered differently.
  wrong_type,
  wrong_shape,
  wrong_dtype,
  bad_value,    ///< A value fails its schema's check, or differs where it must be equal.
  unsupported,  ///< Valid, but the target or the format has no way to hold it.
  usage,        ///< The caller's arguments contradict each other.
  cancelled,
  partly_loaded,  ///< Storage failed while live tensors were being overwritten. See LoadMode.
  timeout,        ///< A rank, or the store, did not answer.
  busy,           ///< The directory has another writer, or the checkpoint was replaced meanwhile.
  diverged,       ///< An object did not keep the state that it was given, or a rehearsal failed.
};

struct Problem {
  Code code = Code::usage;
  /// Starts with a parameter's name, `param_groups` or `global`. Empty for the file as a whole.
  Path path{};
  std::string message{};
  std::string expected{};  ///< Empty where nothing was compared.
  std::string found{};
  std::string entry{};  ///< The Checkpoint entry, or the prefix in a Combined.
};

using Problems = std::vector<Problem>;

/// One line: `fc.weight: exp_avg has shape [3], expected [4]`.
std::string to_string(const Problem& problem);

/// Every failure of this library. what() names the file and lists all problems.
class Error : public std::runtime_error {
 public:
  /// `action` is the message's start, such as "cannot load run.optstate". `problems` must not be
  /// empty.
  Error(const std::string& action, Problems problems, std::string hint = {});

  const Problems& problems() const noexcept { return details_->problems; }
  /// The first problem's code.
  Code code() const noexcept { return problems().front().code; }
  /// A way out, such as the rename that would make the names match. May be empty.
  const std::string& hint() const noexcept { return details_->hint; }

 private:
  struct Details {
    Problems problems;
    std::string hint;
  };
  std::shared_ptr<const Details> details_;
};

}  // namespace optstate
