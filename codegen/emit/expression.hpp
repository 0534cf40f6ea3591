// A rule's tree as C++. It follows runtime/schema/interpreter.cpp, name for name and step for step.
#pragma once

#include <deque>
#include <functional>

#include "emit/code.hpp"
#include "expression/expression.hpp"

namespace optstate::codegen {

/// The code reads the variables `self`, `group`, `global`, `param`, `params`, `index`, `outer`,
/// `name` and `made`.
class ExpressionEmitter {
 public:
  /// Moves code into a function of its own, and returns the call. Compilers limit nesting.
  using Spill = std::function<std::string(const Code&)>;

  /// Gives the call for a part that is one of the table's lets.
  using CallLet = std::function<std::optional<Code>(const expression::Node&)>;

  ExpressionEmitter(const Optimizer& optimizer, const Table& table, Spill spill, CallLet call_let)
      : optimizer_(optimizer),
        table_(table),
        names_(names_for(optimizer, table)),
        spill_(std::move(spill)),
        call_let_(std::move(call_let)) {}

  /// The tree has passed the type check.
  Code emit(const expression::Node& node) const;
  /// A rule::Shapes or a rule::Dtypes.
  Code allowed(const expression::Node& node, Kind kind) const;
  /// An at::Tensor.
  std::string tensor(const expression::Node& node) const;

 private:
  Code unspilled(const expression::Node& node) const;
  Code name(const std::string& text) const;
  Code attribute(const expression::Node& node) const;
  Code call(const expression::Node& node) const;
  Code text_test(const expression::Node& node) const;
  Code list_item(const Code& list, const Code& index) const;
  Code subscript(const expression::Node& node) const;
  Code list(const expression::Node& node) const;
  Code conditional(const expression::Node& node) const;
  Code shallow(Code code) const;

  const Optimizer& optimizer_;
  const Table& table_;
  expression::Names names_;
  mutable std::deque<Field> items_;  // A list's item, as if it were a field.
  Spill spill_;
  CallLet call_let_;
};

}  // namespace optstate::codegen
