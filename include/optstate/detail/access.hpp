#pragma once

#include <utility>

namespace optstate::detail {

/// The library's way to the private parts of the public classes.
struct Access {
  static const auto& adapter(const auto& binding) { return binding.adapter_; }
  static const auto& connection(const auto& ranks) { return ranks.connection_; }
  static const auto& rules(const auto& schema) { return *schema.rules_; }
  static const auto& shards(const auto& ranks) { return ranks.shards_; }
  static auto& implementation(const auto& keyed) { return keyed.implementation(); }
  static auto watch(const auto& object) -> decltype(object.lifetime_.watch()) {
    return object.lifetime_.watch();
  }
  static auto run(const auto& checkpoint) { return checkpoint.run(); }

  template <class Class, class... Arguments>
  static Class make(Arguments&&... arguments) {
    return Class(std::forward<Arguments>(arguments)...);
  }
};

}  // namespace optstate::detail
