// Raising and collecting problems.
#pragma once

#include <c10/util/StringUtil.h>

#include <cstddef>
#include <functional>
#include <span>
#include <string>

#include "optstate/detail/key_view.hpp"
#include "optstate/error.hpp"

namespace optstate::detail {

[[noreturn]] void raise(Problem problem);

/// Throws an Error of one problem. A caller higher up names the action, through naming_action().
template <class... Parts>
[[noreturn]] void fail(Code code, const Parts&... parts) {
  raise({.code = code, .message = std::string(c10::str(parts...))});
}

/// Runs `body`. An Error from it, or a failure to allocate or of a device, is rethrown as an Error
/// that starts with `action`.
void naming_action(const std::string& action, const std::function<void()>& body);

/// Adds what `action` throws to `problems`, under the entry's label unless that is empty.
void collect_problems(const std::string& label, Problems& problems,
                      const std::function<void()>& action);

/// The way from a root down to the value at hand, kept on the stack. It becomes a Path only when
/// there is a problem to report.
class Trail {
 public:
  Trail() = default;
  explicit Trail(KeyView key) : key_(key), is_root_(false) {}

  /// The result borrows this trail and the key.
  Trail operator/(KeyView key) const {
    Trail child(key);
    child.parent_ = this;
    return child;
  }

  Path path() const;

 private:
  const Trail* parent_ = nullptr;
  KeyView key_{0};
  bool is_root_ = true;
};

/// "`verb` `found`, expected `expected`"
Problem mismatch(Code code, Path path, const std::string& verb, std::string found,
                 std::string expected);

/// "1 problem", "2 problems"
std::string counted(std::size_t count, const std::string& noun);

/// "a, b, c". Of a long list it gives only the end.
std::string last_ones_joined(std::span<const std::string> items);

bool is_utf8(std::string_view text);

/// Makes text from a file safe to print: control characters and bytes that are not UTF-8.
std::string escaped(std::string_view text);

}  // namespace optstate::detail
