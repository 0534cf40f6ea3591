// Tells whoever borrows an object that it is gone.
#pragma once

#include <memory>
#include <optional>

namespace optstate::detail {

/// By default it watches nothing, and never ends.
class LifeWatch {
 public:
  LifeWatch() = default;
  explicit LifeWatch(std::weak_ptr<const void> token) {
    if (!token.expired()) token_ = std::move(token);
  }

  bool has_ended() const { return token_ && token_->expired(); }

 private:
  std::optional<std::weak_ptr<const void>> token_;
};

/// A member that stays with its object's address: a copy or a move starts another.
class Lifetime {
 public:
  Lifetime() = default;
  Lifetime(const Lifetime& /*other*/) {}
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment): it takes nothing.
  Lifetime& operator=(const Lifetime& /*other*/) { return *this; }

  LifeWatch watch() const { return LifeWatch(token_); }

 private:
  std::shared_ptr<const void> token_ = std::make_shared<char>();
};

}  // namespace optstate::detail
