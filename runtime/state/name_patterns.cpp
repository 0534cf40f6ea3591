#include "state/name_patterns.hpp"

#include <algorithm>

#include "state/failure.hpp"

namespace optstate::detail {
namespace {

using Segments = std::vector<std::string_view>;

std::string dotted(std::span<const std::string_view> segments) {
  std::string name;
  for (const std::string_view segment : segments) (name += name.empty() ? "" : ".") += segment;
  return name;
}

Segments wildcards_in(std::string_view pattern) {
  Segments all = segments_of(pattern);
  std::erase_if(
      all, [](std::string_view segment) { return segment.find('*') == std::string_view::npos; });
  return all;
}

std::string with_matches(std::string_view pattern, std::span<const std::string_view> matched) {
  Segments segments = segments_of(pattern);
  for (std::string_view& segment : segments) {
    if (segment.starts_with('*')) segment = std::exchange(matched, matched.subspan(1)).front();
  }
  return dotted(segments);
}

}  // namespace

Segments segments_of(std::string_view name) {
  Segments segments;
  for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    segments.push_back(name.substr(0, dot));
    name.remove_prefix(dot + 1);
  }
  segments.push_back(name);
  return segments;
}

void NamePatterns::add(const Rename& rule) {
  const bool is_anywhere = rule.from().starts_with("**.");
  const std::string rest = rule.from().substr(is_anywhere ? 3 : 0);
  const Segments inner = wildcards_in(rest);
  if (std::ranges::count(inner, "*") != std::ssize(inner) ||
      wildcards_in(rule.from()) != wildcards_in(rule.to()))
    fail(Code::usage, "the patterns '", rule.from(), "' and '", rule.to(),
         "' need the same wildcards, each a whole segment: '*', or '**' at the start");
  Form form{is_anywhere, {}};
  for (const std::string_view segment : segments_of(rest)) form.second.push_back(segment == "*");
  by_form_[form].insert(rest, rule.to());
}

std::optional<NamePatterns::Match> NamePatterns::match(std::string_view name) const {
  if (by_form_.empty()) return std::nullopt;
  const Segments segments = segments_of(name);
  const std::string* best = nullptr;
  Segments best_matched;
  std::pair<std::size_t, std::ptrdiff_t> best_rank;
  for (const auto& [form, rules] : by_form_) {
    const auto& [is_anywhere, is_wild] = form;
    for (std::size_t start = 0;
         start + is_wild.size() <= segments.size() && (is_anywhere || start == 0); ++start) {
      Segments key(segments.begin() + start, segments.begin() + start + is_wild.size());
      const std::size_t length = key.back().data() + key.back().size() - name.data();
      Segments matched;
      if (is_anywhere)
        matched.push_back(name.substr(0, start == 0 ? 0 : key.front().data() - name.data() - 1));
      for (std::size_t i = 0; i < key.size(); ++i) {
        if (is_wild[i]) matched.push_back(std::exchange(key[i], "*"));
      }
      const std::string* const to = rules.find(dotted(key));
      const std::pair rank(length, std::ranges::count(is_wild, false));
      if (to == nullptr || (best && rank <= best_rank)) continue;
      best = to;
      best_matched = std::move(matched);
      best_rank = rank;
    }
  }
  if (best == nullptr) return std::nullopt;
  return Match{best_rank.first, with_matches(*best, best_matched)};
}

Renames patterns_between(std::string_view from, std::string_view to) {
  Segments a = segments_of(from);
  Segments b = segments_of(to);
  while (a.size() > 1 && b.size() > 1 && a.back() == b.back()) a.pop_back(), b.pop_back();
  const auto is_number = [](std::string_view segment) {
    return segment.find_first_not_of("0123456789") == std::string_view::npos;
  };
  std::ranges::replace_if(a, is_number, "*");
  std::ranges::replace_if(b, is_number, "*");
  Renames patterns;
  const auto add = [&](const std::string& head, std::size_t start) {
    const std::string old = head + dotted(std::span(a).subspan(start));
    const std::string next = head + dotted(std::span(b).subspan(start));
    const bool is_sound = wildcards_in(old) == wildcards_in(next) &&
                          std::ranges::count(a, "*") == std::ssize(wildcards_in(dotted(a)));
    if (is_sound && old != next && !wildcards_in(old).empty())
      patterns.push_back(Rename::pattern(old, next));
  };
  add("", 0);
  add("**.", std::min<std::size_t>(std::ranges::mismatch(a, b).in1 - a.begin(),
                                   std::min(a.size(), b.size()) - 1));
  return patterns;
}

}  // namespace optstate::detail
