// Spellings that optstatec and the runtime must agree on, and help with misspelt ones.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace optstate::expression {

/// The dtypes that an expression can name, as `torch` spells them.
inline constexpr std::array<std::string_view, 21> kDtypeNames = {
    "bool",          "uint8",       "uint16",        "uint32",          "uint64",
    "int8",          "int16",       "int32",         "int64",           "float16",
    "bfloat16",      "float32",     "float64",       "complex32",       "complex64",
    "complex128",    "float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz",
    "float8_e8m0fnu"};

/// Into a tuple, or else into a nested dict.
struct WireStep {
  std::optional<std::size_t> index{};
  std::string subkey{};

  bool operator==(const WireStep&) const = default;
};

/// Stands in a key for the position in a list that is spread over several keys.
inline constexpr std::string_view kIndexMark = "{index}";

/// Where a field lies in PyTorch's dict: `eps`, `ns[0][1]`, `quant_state[absmax]` or `sum_{index}`.
/// The key is empty in a table that is itself a tuple.
struct WireName {
  std::string key{};
  std::vector<WireStep> path{};

  bool is_plain() const { return path.empty(); }
  bool is_numbered() const { return key.find(kIndexMark) != std::string::npos; }
  bool operator==(const WireName&) const = default;
};

WireName parse_wire_name(std::string_view text);

/// How many steps the two take together. Nothing if their keys differ.
std::optional<std::size_t> shared_steps(const WireName& a, const WireName& b);
/// Whether one takes for a tuple or a dict what the other takes for something else.
bool clashes(const WireName& a, const WireName& b);

/// The number that `key` has where `pattern` has kIndexMark, if the two are otherwise equal.
std::optional<std::size_t> number_in_key(std::string_view pattern, std::string_view key);
std::string numbered_key(std::string pattern, std::size_t number);

/// Whether `key` is `pattern`, where a leading `*` stands for any prefix, and kIndexMark for a
/// number.
bool matches_key(std::string_view pattern, std::string_view key);

/// The parts between commas, without surrounding spaces.
std::vector<std::string> split_names(std::string_view text);

/// The candidate that `name` most likely meant, or empty if none is close.
std::string_view closest_name(std::string_view name, std::span<const std::string> candidates);

}  // namespace optstate::expression
