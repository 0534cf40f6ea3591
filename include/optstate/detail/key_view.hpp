#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "optstate/path.hpp"

namespace optstate::detail {

/// A borrowed Key, so that a look-up allocates nothing.
struct KeyView {
  KeyView(std::string_view text) : name(text) {}
  KeyView(const char* text) : name(text) {}
  KeyView(const std::string& text) : name(text) {}
  template <std::integral T>
  KeyView(T number) : index(static_cast<std::int64_t>(number)), is_name(false) {}
  KeyView(const Key& key) : KeyView(key.is_name() ? KeyView(key.name()) : KeyView(key.index())) {}

  bool operator==(const KeyView&) const = default;

  Key owned() const { return is_name ? Key(name) : Key(index); }

  std::uint32_t hash() const {
    const std::uint64_t bits =
        is_name ? std::hash<std::string_view>()(name) : static_cast<std::uint64_t>(index);
    return static_cast<std::uint32_t>((bits * 0x9E3779B97F4A7C15U) >> 32U);
  }

  std::string_view name{};
  std::int64_t index = 0;
  bool is_name = true;
};

[[noreturn]] void throw_missing_key(KeyView key);

}  // namespace optstate::detail
