#include "cli/names_file.hpp"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "optstate/dict.hpp"
#include "state/failure.hpp"

namespace optstate::cli {
namespace {

using detail::fail;

constexpr std::size_t kMostNamesBytes = std::size_t{64} << 20U;

// It may be a pipe, whose size is known only at its end.
std::string read_capped(const std::filesystem::path& path) {
  std::ifstream stream(path, std::ios::binary);
  std::string bytes;
  for (std::array<char, 65536> piece{}; stream && bytes.size() <= kMostNamesBytes;)
    bytes.append(piece.data(), stream.read(piece.data(), piece.size()).gcount());
  if (bytes.size() > kMostNamesBytes)
    fail(Code::limit, "it is larger than 64 MiB, so it is no list of names");
  if (!stream.eof()) fail(Code::io, "it cannot be read: ", std::generic_category().message(errno));
  return bytes;
}

// Names have no zero bytes, so one marks UTF-16, and its place gives the byte order.
std::string as_utf8(std::string bytes) {
  const std::size_t zero = bytes.find('\0');
  const bool is_marked = bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF");
  if (!is_marked && zero == std::string::npos) return bytes;
  iconv_t converter =
      iconv_open("UTF-8", is_marked ? "UTF-16" : (zero % 2 == 0 ? "UTF-16BE" : "UTF-16LE"));
  std::string text(2 * bytes.size(), '\0');
  std::array ends = {bytes.data(), text.data()};
  std::array left = {bytes.size(), text.size()};
  iconv(converter, ends.data(), left.data(), &ends[1], &left[1]);
  iconv_close(converter);
  if (left[0] > 0) fail(Code::bad_format, "it is neither UTF-8 nor UTF-16; save it as UTF-8");
  return text.substr(0, text.size() - left[1]);
}

}  // namespace

bool looks_like_code(std::string_view line) {
  return line.ends_with(',') || line.find_first_of("['\"") == 0 ||
         line.find("(['") != std::string_view::npos;
}

std::string_view trimmed(std::string_view line) {
  for (std::size_t before = 0; before != line.size();) {
    before = line.size();
    // Also a no-break space, a byte-order mark, a zero-width space and DOS's end of file.
    for (const std::string_view blank :
         {" ", "\t", "\r", "\n", "\xC2\xA0", "\xEF\xBB\xBF", "\xE2\x80\x8B", "\x1A"}) {
      if (line.starts_with(blank)) line.remove_prefix(blank.size());
      if (line.ends_with(blank)) line.remove_suffix(blank.size());
    }
  }
  return line;
}

std::vector<std::string> read_names(const std::filesystem::path& path) {
  const std::string text = as_utf8(read_capped(path));
  std::vector<std::string> names;
  Dict<std::size_t> lines;
  std::string_view rest = text;
  for (std::size_t line = 1; !rest.empty(); ++line) {
    const std::size_t end = std::min(rest.find_first_of("\r\n"), rest.size());
    const std::string name(trimmed(rest.substr(0, end)));
    rest.remove_prefix(std::min(rest.size(), end + (rest.substr(end).starts_with("\r\n") ? 2 : 1)));
    if (name.empty()) continue;
    if (detail::escaped(name) != name)
      fail(Code::bad_format, "line ", line, ": '", name.substr(0, 60), "' is not printable UTF-8");
    if (looks_like_code(name))
      fail(Code::bad_format, "line ", line, ": ", name.substr(0, 60),
           " is part of a Python or JSON list; write one bare name on each line");
    if (!lines.insert(name, line))
      fail(Code::ambiguous, "line ", line, ": ", name, " is already on line ", lines.at(name));
    names.push_back(name);
  }
  return names;
}

}  // namespace optstate::cli
