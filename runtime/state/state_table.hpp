// An optimizer's state, as it passes between files and live optimizers.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "optstate/state_dict.hpp"
#include "state/bulk_vector.hpp"
#include "state/cells.hpp"
#include "state/interner.hpp"
#include "state/tensor_info.hpp"
#include "state/value_rule.hpp"

namespace optstate::detail {

inline constexpr std::size_t kNoRow = std::numeric_limits<std::size_t>::max();

/// A row for each parameter and a column for each of PyTorch's keys. Rows that have the same keys
/// share one list of columns, and parameters of one shape and dtype share that, so a row costs its
/// name and its values. The public members mean what they do in StateDict.
class StateTable {
 public:
  struct Group {
    std::vector<std::size_t> rows{};
    Map options{};
  };
  /// The parameter's own, where the source knew them.
  struct Layout {
    std::optional<std::vector<std::int64_t>> shape{};
    std::optional<at::ScalarType> dtype{};
    std::vector<std::int64_t> strides{};  // Dense ones, or none.

    std::optional<TensorInfo> info() const;
  };
  /// What few rows have.
  struct Details {
    std::vector<std::string> aliases{};
    std::shared_ptr<const Object> subclass{};  // Of the Python dict that held the state.
  };

  std::string kind;
  std::int64_t version = 0;
  /// The schema that it was saved under, as schema/embedded.hpp encodes it; or empty.
  std::string schema;
  std::vector<Group> groups;
  Map global;
  bool has_membership = true;
  bool has_names = true;
  /// Set by a capture, to spare other saves a search for tensors on devices.
  bool has_device_params = false;
  /// Set by a capture, for the save to apply as it reads the tensors.
  std::vector<RuledTensor> ruled_tensors;
  std::map<std::size_t, Details> details;  // By row.

  std::size_t size() const { return rows_.size(); }
  void reserve(std::size_t rows, std::size_t cells_per_row);
  /// Adds a row with no state. Returns kNoRow, and adds nothing, if the name is taken.
  std::size_t add_row(std::string name);
  /// Also fills the row.
  std::size_t add_row(std::string name, ParamState param);

  const std::string& name(std::size_t row) const { return rows_.begin()[row].first; }
  /// The row, or kNoRow. `guess` is tried first, which saves a look-up where the order is known.
  std::size_t find(std::string_view name, std::size_t guess = kNoRow) const;
  bool contains(std::string_view name) const { return rows_.contains(name); }
  /// One name for each row. Returns a row whose name is taken, and changes nothing; or kNoRow.
  std::size_t set_names(const std::vector<std::string>& names);
  std::span<const std::string> aliases(std::size_t row) const;

  const Layout& layout(std::size_t row) const { return layouts_[row_at(row).layout]; }
  void set_layout(std::size_t row, const TensorInfo& param, at::IntArrayRef strides = {});

  Cells cells(std::size_t row) const;
  /// The row's values, in the order of its keys. Valid until a state is set.
  std::span<Value> values(std::size_t row);
  /// For a pass over the rows that is at `row`.
  void prefetch_after(std::size_t row) const;
  /// Rows have the same number here if they have the same keys in the same order.
  std::uint32_t columns_of(std::size_t row) const { return row_at(row).columns; }
  /// The number of a list of distinct keys.
  std::uint32_t add_columns(std::span<const KeyView> keys);
  /// Gives the row these columns, and returns their values, which start as None.
  std::span<Value> set_columns(std::size_t row, std::uint32_t columns);
  void set_state(std::size_t row, Map state);

  /// Copies, in the public form.
  Map state(std::size_t row) const;
  ParamState param(std::size_t row) const;
  ParamGroup group(std::size_t number) const;

  /// For each row, the position of its first group; `groups.size()` if it has none.
  std::vector<std::size_t> first_groups() const;

 private:
  struct Row {
    std::uint32_t columns = 0;
    std::uint32_t layout = 0;
    std::size_t first_cell = 0;
  };

  const Row& row_at(std::size_t row) const { return rows_.begin()[row].second; }
  Row& row_at(std::size_t row) { return rows_.begin()[row].second; }

  Dict<Row> rows_;
  BulkVector<Value> cells_;
  // The first of each stands for none.
  std::vector<std::vector<Key>> columns_{1};
  std::vector<Layout> layouts_{1};
  Interner known_columns_;
  Interner known_layouts_;
  std::uint32_t last_columns_ = 0;
};

/// Throws Error for a member of a group that is not among the parameters.
StateTable table_of(StateDict state);
StateDict state_dict_of(const StateTable& table);

}  // namespace optstate::detail
