// The attributes of TorchScript modules and of libtorch's archives, as values and back.
#pragma once

#include <ATen/core/ivalue.h>

#include "optstate/value.hpp"

namespace optstate::detail {

/// Throws an Error that names the attribute, for a type that no Value stands for.
Value value_of_attribute(const c10::IValue& attribute, const std::string& name);

/// Throws Error where the value is not of that type.
c10::IValue attribute_of(const Value& value, const c10::TypePtr& type);

}  // namespace optstate::detail
