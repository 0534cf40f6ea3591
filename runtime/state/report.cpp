#include "optstate/report.hpp"

#include <algorithm>
#include <ostream>

#include "state/failure.hpp"
#include "state/size_text.hpp"

namespace optstate {
namespace {

template <class Item, class Format>
void add_lines(std::string& text, const char* label, const std::vector<Item>& items,
               Format format) {
  constexpr std::size_t kMostLines = 8;
  for (std::size_t i = 0; i < std::min(items.size(), kMostLines); ++i) {
    text += c10::str("\n  ", label, ": ", detail::escaped(format(items[i])));
  }
  if (items.size() > kMostLines) {
    text += c10::str("\n  ", label, ": ", items.size() - kMostLines, " more");
  }
}

}  // namespace

std::string to_string(const SaveReport& report) {
  return c10::str(detail::size_text(report.bytes), " in ", detail::seconds_text(report.seconds),
                  ", which held up training for ", detail::seconds_text(report.seconds_blocked));
}

std::ostream& operator<<(std::ostream& stream, const SaveReport& report) {
  return stream << to_string(report);
}

std::string to_string(const LoadReport& report) {
  std::string text =
      (report.dry_run ? "would load " : "loaded ") + detail::counted(report.loaded.size(), "item");
  if (!report.dry_run) {
    text += c10::str(": ", detail::size_text(report.bytes_copied), " copied, ",
                     detail::size_text(report.bytes_mapped), " mapped, payload ",
                     report.payload_verified ? "verified" : "not verified");
  }
  const auto as_is = [](const std::string& line) { return line; };
  add_lines(text, "missing", report.missing, as_is);
  add_lines(text, "skipped", report.unexpected, as_is);
  add_lines(text, "renamed", report.renamed, [](const auto& r) { return r.from + " -> " + r.to; });
  add_lines(text, "changed", report.changed, [](const LoadReport::Changed& c) {
    return c.option + " " + to_string(c.before) + " -> " + to_string(c.after);
  });
  add_lines(text, "note", report.notes, as_is);
  return text;
}

std::ostream& operator<<(std::ostream& stream, const LoadReport& report) {
  return stream << to_string(report);
}

}  // namespace optstate
