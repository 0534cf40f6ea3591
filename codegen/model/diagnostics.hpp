#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "model/model.hpp"

namespace optstate::codegen {

/// Collects errors and warnings, so that one run reports them all.
class Diagnostics {
 public:
  explicit Diagnostics(bool warnings_are_errors = false) : is_strict_(warnings_are_errors) {}

  /// Repeats are dropped: a table is checked once for each place that uses it.
  void error(Location at, std::string_view message);
  /// For a fault with no position, such as an unreadable file.
  void error(const std::string& path, std::string_view message);
  void warning(Location at, std::string_view message);

  /// Both count only errors.
  bool empty() const { return errors_ == 0; }
  std::size_t size() const { return errors_; }

  /// `file:line:col: error: message`, the source line and a caret for each, in source order.
  std::string render() const;

 private:
  struct Entry {
    std::string path;
    std::size_t offset;
    std::string text;
    bool operator==(const Entry&) const = default;
  };
  /// False for a repeat.
  bool add(Location at, std::string_view severity, std::string_view message);

  std::vector<Entry> entries_;
  std::size_t errors_ = 0;
  bool is_strict_;
};

/// "; did you mean 'x'?", or nothing if no candidate is close.
std::string did_you_mean(std::string_view name, std::span<const std::string> candidates);

}  // namespace optstate::codegen
