// One save in the local tier. It has a folder on each node, whose name says all of this.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <tuple>

namespace optstate::detail {

struct LocalStep {
  std::int64_t step = 0;
  std::int64_t serial = 0;      ///< Rises with each save.
  std::int64_t rank_count = 0;  ///< Zero for one file that is not sharded.
  std::int64_t tolerated = 0;   ///< As in an Account.
  std::string branch{};         ///< See Branches.
  std::string run{};

  static std::optional<LocalStep> named(const std::string& name);
  std::string name() const;
  /// The file whose presence commits it.
  std::string index_name() const;

  auto operator<=>(const LocalStep&) const = default;
  static auto fields(auto& m) {
    return std::tie(m.step, m.serial, m.rank_count, m.tolerated, m.branch, m.run);
  }
};

/// While one exists, this rank does not reuse its files of that step.
using Pin = std::shared_ptr<const LocalStep>;

/// The rank that wrote a file of this name, or -1.
int origin_of(const std::string& file_name);

}  // namespace optstate::detail
