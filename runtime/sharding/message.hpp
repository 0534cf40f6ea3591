// Values and errors as bytes, for the store.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "optstate/error.hpp"
#include "optstate/value.hpp"

namespace optstate::detail {

std::string encode_message(const Value& message);
Value decode_message(const std::string& bytes);

/// Many numbers cost far less this way than as a List.
Bytes packed(std::span<const std::int64_t> numbers);
std::vector<std::int64_t> unpacked(const Value& bytes);

/// A long list of problems is cut short.
Value value_of_error(const Error& error);
Error error_of_value(const Value& value);

}  // namespace optstate::detail
