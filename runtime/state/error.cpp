#include "optstate/error.hpp"

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <bit>
#include <new>

#include "state/failure.hpp"

namespace optstate {
namespace {

std::string line_of(const Problem& problem) {
  constexpr std::size_t kLongestLine = 2000;
  const std::string line = to_string(problem);
  return line.size() <= kLongestLine ? line : detail::escaped(line.substr(0, kLongestLine)) + "...";
}

std::string render(const std::string& action, const Problems& problems, const std::string& hint) {
  std::string text = action.empty() ? "" : action + ": ";
  if (problems.size() == 1 && (problems[0].path.empty() || action.empty())) {
    text += line_of(problems[0]);
  } else {
    text += detail::counted(problems.size(), "problem");
    constexpr std::size_t kMostLines = 100;
    for (std::size_t i = 0; i < std::min(problems.size(), kMostLines); ++i)
      text += "\n  " + line_of(problems[i]);
    if (problems.size() > kMostLines)
      text += c10::str("\n  and ", problems.size() - kMostLines, " more");
  }
  return hint.empty() ? text : text + "\nhint: " + hint;
}

struct Character {
  unsigned code = 0;
  std::size_t length = 0;  // Zero if the bytes are not UTF-8.
};

Character first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {lead, 1};
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return {};
  unsigned code = lead & (0xFFU >> (length + 1));
  for (const char next : text.substr(1, length - 1)) {
    if ((static_cast<unsigned char>(next) & 0xC0U) != 0x80) return {};
    code = (code << 6U) | (static_cast<unsigned char>(next) & 0x3FU);
  }
  constexpr std::array<unsigned, 3> kLowest = {0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code < kLowest.at(length - 2) || code > 0x10FFFF || surrogate ? Character()
                                                                       : Character{code, length};
}

std::size_t printable_length(std::string_view text) {
  const auto [code, length] = first_character(text);
  const bool control = code < 0x20 || (code >= 0x7F && code < 0xA0);
  const bool reorders_text =
      (code >= 0x202A && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  return control || reorders_text ? 0 : length;
}

}  // namespace

std::string to_string(const Key& key) {
  return key.is_name() ? detail::escaped(key.name()) : std::to_string(key.index());
}

std::string to_string(const Path& path) {
  std::string text;
  for (const Step& step : path) {
    if (step.key.is_name()) {
      text += (text.empty() ? "" : ".") + to_string(step.key);
    } else {
      text += "[" + to_string(step.key) + "]";
    }
  }
  return text;
}

std::string to_string(const Problem& problem) {
  std::string text = problem.entry.empty() ? "" : detail::escaped(problem.entry) + ": ";
  if (!problem.path.empty()) {
    const auto rest = std::find_if(problem.path.begin() + 1, problem.path.end(),
                                   [](const Step& step) { return step.key.is_name(); });
    text += to_string(Path(problem.path.begin(), rest)) + ": ";
    if (rest != problem.path.end()) text += to_string(Path(rest, problem.path.end())) + " ";
  }
  return text + detail::escaped(problem.message);
}

Error::Error(const std::string& action, Problems problems, std::string hint)
    : std::runtime_error(render(action, problems, hint)),
      details_(std::make_shared<Details>(Details{std::move(problems), std::move(hint)})) {}

namespace detail {

void raise(Problem problem) { throw Error("", {std::move(problem)}); }

void collect_problems(const std::string& label, Problems& problems,
                      const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    for (const Problem& problem : error.problems()) {
      problems.push_back(problem);
      if (!label.empty()) problems.back().entry = label;
    }
  }
}

void naming_action(const std::string& action, const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    throw Error(action, error.problems(), error.hint());
  } catch (const c10::Error& error) {
    throw Error(action, {{.code = Code::io, .message = error.what_without_backtrace()}});
  } catch (const std::bad_alloc&) {
    throw Error(action, {{.code = Code::io, .message = "out of memory"}});
  }
}

void throw_missing_key(KeyView key) {
  raise({.code = Code::missing, .path = {key.owned()}, .message = "no such key"});
}

Path Trail::path() const {
  Path path = parent_ == nullptr ? Path() : parent_->path();
  if (!is_root_) path.emplace_back(key_.owned());
  return path;
}

Problem mismatch(Code code, Path path, const std::string& verb, std::string found,
                 std::string expected) {
  std::string message = verb + " " + found + ", expected " + expected;
  return {code, std::move(path), std::move(message), std::move(expected), std::move(found)};
}

std::string counted(std::size_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

std::string last_ones_joined(std::span<const std::string> items) {
  constexpr std::size_t kMostJoined = 20;
  if (items.size() <= kMostJoined) return c10::Join(", ", items);
  return "..., " + c10::Join(", ", items.last(kMostJoined));
}

bool is_utf8(std::string_view text) {
  for (std::size_t length = 1; !text.empty() && length > 0; text.remove_prefix(length))
    length = first_character(text).length;
  return text.empty();
}

std::string escaped(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    if (length > 0) {
      out += text.substr(0, length);
    } else {
      constexpr std::string_view kDigits = "0123456789abcdef";
      const auto byte = static_cast<unsigned char>(text[0]);
      out += {'\\', 'x', kDigits[byte >> 4U], kDigits[byte & 0xFU]};
    }
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return out;
}

}  // namespace detail
}  // namespace optstate
