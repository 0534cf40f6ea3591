#pragma once

#include "optstate/detail/record.hpp"
#include "state/cells.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {

/// A parameter's state that has passed its rules with no finding, and the record that it became.
/// Rules see no more than keys, numbers, shapes and dtypes, so state that has the same ones passes
/// too, if its parameter is of the same Case and no rule reads names. It holds no tensor.
class Precedent {
 public:
  /// Remembers nothing unless the state is only numbers and tensors, which the record has as they
  /// are.
  void remember(const Cells& wire, const Record& record);
  /// Fills an empty record, if the state is like the remembered one.
  bool apply(const Cells& wire, Record& out) const;

 private:
  struct Sample {
    Key key;
    Value number;  // Also that of a tensor with one element.
    std::optional<at::ScalarType> dtype{};
    c10::DimVector shape{};

    bool is_like(const Value& value) const;
  };
  struct Filling {
    std::size_t slot;
    std::optional<std::size_t> cell;  // Which has the tensor.
    Value number{};
  };

  bool is_known_ = false;
  std::vector<Sample> samples_;
  std::vector<Filling> fillings_;
};

}  // namespace optstate::detail
