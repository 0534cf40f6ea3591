#include "optstate/error.hpp"

#include <c10/util/Exception.h>

#include <algorithm>
#include <new>

#include "expression/text.hpp"
#include "state/failure.hpp"

namespace optstate {
namespace {

std::string line_of(const Problem& problem) {
  constexpr std::size_t kLongestLine = 2000;
  const std::string line = to_string(problem);
  return line.size() <= kLongestLine ? line : detail::escaped(line.substr(0, kLongestLine)) + "...";
}

std::string render(const std::string& action, const Problems& problems, const std::string& hint) {
  std::string text = action.empty() ? "" : detail::escaped(action) + ": ";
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
  return hint.empty() ? text : text + "\nhint: " + expression::escaped(hint, "\n");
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

bool is_utf8(std::string_view text) { return expression::is_utf8(text); }

std::string escaped(std::string_view text) { return expression::escaped(text); }

}  // namespace detail
}  // namespace optstate
