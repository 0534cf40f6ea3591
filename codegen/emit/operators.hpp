// Python's operators, in the plainest C++ that their operands' types allow.
#pragma once

#include <optional>

#include "emit/code.hpp"
#include "expression/expression.hpp"

namespace optstate::codegen {

/// One of the helpers in optstate/detail/arithmetic.hpp, on known operands.
Code arithmetic(std::string_view function, Operands operands, unsigned faults,
                std::optional<Kind> result = {});
/// Arithmetic or an ordering, on known operands.
Code binary(expression::Op op, const Code& a, const Code& b);
Code equality(const Code& a, const Code& b, bool wants_equal);

}  // namespace optstate::codegen
