#include "expression/names.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <numeric>
#include <utility>

namespace optstate::expression {
namespace {

// Edits between two names. Case is ignored, and swapping neighbours is one edit.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  const auto alike = [](unsigned char x, unsigned char y) {
    return std::tolower(x) == std::tolower(y);
  };
  std::vector<std::size_t> older(b.size() + 1);
  std::vector<std::size_t> old(b.size() + 1);
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (std::size_t i = 1; i <= a.size(); ++i) {
    older.swap(old);
    old.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      row[j] =
          std::min({old[j] + 1, row[j - 1] + 1, old[j - 1] + (alike(a[i - 1], b[j - 1]) ? 0 : 1)});
      if (i > 1 && j > 1 && alike(a[i - 1], b[j - 2]) && alike(a[i - 2], b[j - 1])) {
        row[j] = std::min(row[j], older[j - 2] + 1);
      }
    }
  }
  return row.back();
}

std::optional<std::size_t> whole_number(std::string_view text) {
  std::size_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

}  // namespace

WireName parse_wire_name(std::string_view text) {
  constexpr std::size_t kMostSteps = 8;
  std::vector<WireStep> path;
  while (text.ends_with(']') && path.size() < kMostSteps) {
    const std::size_t open = text.rfind('[');
    if (open == std::string_view::npos || open + 2 == text.size()) break;
    const std::string_view inner = text.substr(open + 1, text.size() - open - 2);
    const std::optional<std::size_t> index = whole_number(inner);
    if (open == 0 && !index) break;
    path.insert(path.begin(), {index, std::string(index ? "" : inner)});
    text = text.substr(0, open);
  }
  return {std::string(text), std::move(path)};
}

std::optional<std::size_t> shared_steps(const WireName& a, const WireName& b) {
  if (a.key != b.key) return std::nullopt;
  return std::ranges::mismatch(a.path, b.path).in1 - a.path.begin();
}

bool clashes(const WireName& a, const WireName& b) {
  const std::optional<std::size_t> shared = shared_steps(a, b);
  if (!shared || a == b) return false;
  return *shared == std::min(a.path.size(), b.path.size()) ||
         a.path[*shared].index.has_value() != b.path[*shared].index.has_value();
}

std::optional<std::size_t> number_in_key(std::string_view pattern, std::string_view key) {
  const std::size_t start = pattern.find(kIndexMark);
  if (start == std::string_view::npos) return std::nullopt;
  const std::size_t fixed = pattern.size() - kIndexMark.size();
  if (key.size() <= fixed) return std::nullopt;
  const std::optional<std::size_t> number = whole_number(key.substr(start, key.size() - fixed));
  return number && numbered_key(std::string(pattern), *number) == key ? number : std::nullopt;
}

std::string numbered_key(std::string pattern, std::size_t number) {
  return pattern.replace(pattern.find(kIndexMark), kIndexMark.size(), std::to_string(number));
}

bool matches_key(std::string_view pattern, std::string_view key) {
  if (pattern.starts_with('*')) return key.ends_with(pattern.substr(1));
  return key == pattern || number_in_key(pattern, key);
}

std::vector<std::string> split_names(std::string_view text) {
  std::vector<std::string> names;
  while (!text.empty()) {
    std::string_view name = text.substr(0, text.find(','));
    text.remove_prefix(std::min(text.size(), name.size() + 1));
    while (name.starts_with(' ')) name.remove_prefix(1);
    while (name.ends_with(' ')) name.remove_suffix(1);
    if (!name.empty()) names.emplace_back(name);
  }
  return names;
}

std::string_view closest_name(std::string_view name, std::span<const std::string> candidates) {
  std::string_view best;
  std::size_t limit = std::max<std::size_t>(1, (name.size() + 1) / 3) + 1;
  for (const std::string& candidate : candidates) {
    const auto [shorter, longer] = std::minmax({name.size(), candidate.size()});
    if (longer - shorter >= limit) continue;
    if (const std::size_t distance = edit_distance(name, candidate); distance < limit) {
      limit = distance;
      best = candidate;
    }
  }
  return best;
}

}  // namespace optstate::expression
