#pragma once

namespace optstate::detail {

/// The runtime's way to the private parts of the public handles.
struct Access {
  static const auto& connection(const auto& ranks) { return ranks.connection_; }
  static const auto& shards(const auto& ranks) { return ranks.shards_; }
  static auto& implementation(const auto& keyed) { return *keyed.implementation_; }
  static auto members(const auto& checkpoint) { return checkpoint.members(); }

  template <class Handle, class Owned>
  static Handle wrap(Owned owned) {
    return Handle(static_cast<Owned&&>(owned));
  }
};

}  // namespace optstate::detail
