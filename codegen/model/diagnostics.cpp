#include "model/diagnostics.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>

#include "expression/text.hpp"

namespace optstate::codegen {

using expression::escaped;

void Diagnostics::error(Location at, std::string_view message) {
  errors_ += add(at, "error", message) ? 1 : 0;
}

void Diagnostics::warning(Location at, std::string_view message) {
  is_strict_ ? error(at, message) : void(add(at, "warning", message));
}

bool Diagnostics::add(Location at, std::string_view severity, std::string_view message) {
  const std::string_view text = at.source->text;
  const std::string_view before = text.substr(0, at.offset);
  std::size_t line_start = before.rfind('\n') + 1;  // npos + 1 is 0.
  if (line_start == 0 && before.starts_with("\xEF\xBB\xBF")) line_start = 3;
  const std::string_view line =
      text.substr(line_start, text.find_first_of("\r\n", line_start) - line_start);
  const auto blanked = [](std::string_view start) {
    std::string blanks;
    for (const char c : start) {
      const bool continues_character = (static_cast<unsigned char>(c) & 0xC0U) == 0x80U;
      if (!continues_character) blanks += c == '\t' ? '\t' : ' ';
    }
    return blanks;
  };
  const std::string_view start = before.substr(line_start);
  Entry entry{at.source->path, at.offset,
              fmt::format("{}:{}:{}: {}: {}\n{}\n{}^\n", escaped(at.source->path),
                          std::ranges::count(before, '\n') + 1, blanked(start).size() + 1, severity,
                          escaped(message), escaped(line, "\t"), blanked(escaped(start, "\t")))};
  if (std::ranges::count(entries_, entry) > 0) return false;
  entries_.push_back(std::move(entry));
  return true;
}

void Diagnostics::error(const std::string& path, std::string_view message) {
  ++errors_;
  entries_.push_back({path, 0, fmt::format("{}: error: {}\n", escaped(path), escaped(message))});
}

std::string Diagnostics::render() const {
  std::vector<Entry> sorted = entries_;
  std::ranges::stable_sort(sorted, {}, [](const Entry& e) { return std::tie(e.path, e.offset); });
  std::string text;
  for (const Entry& entry : sorted) text += entry.text;
  return text;
}

std::string did_you_mean(std::string_view name, std::span<const std::string> candidates) {
  const std::string_view closest = expression::closest_name(name, candidates);
  return closest.empty() ? "" : fmt::format("; did you mean '{}'?", closest);
}

}  // namespace optstate::codegen
