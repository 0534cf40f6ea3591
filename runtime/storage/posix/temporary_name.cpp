#include "storage/posix/temporary_name.hpp"

#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <sstream>

#include "state/failure.hpp"
#include "storage/posix/directory.hpp"

namespace optstate::detail {
namespace {

// The mark, the writer and 16 random digits follow the stem. Release 0.2.0 named no writer.
constexpr std::string_view kTemporaryMark = ".optstate-tmp-";
constexpr std::size_t kLongestStem = 200;  // A name has 255 bytes at most.
constexpr std::size_t kRandomDigits = 16;
constexpr std::size_t kWriterLength = 21;
constexpr std::time_t kSecondsUntilAbandoned = 3600;

struct WriterOfFile {
  unsigned space = 0;  // Equal where a process id means the same.
  unsigned process = 0;
  unsigned start = 0;  // Ids are used again. Zero if it cannot be told.
};

std::string first_line_of(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

WriterOfFile writer_here(unsigned process) {
  std::error_code unknown;
  const std::string ids = std::filesystem::read_symlink("/proc/self/ns/pid", unknown);
  const std::string boot = first_line_of("/proc/sys/kernel/random/boot_id");
  // Machines that start from one snapshot share a boot's id.
  const std::string host = first_line_of("/proc/sys/kernel/hostname");
  const std::string space = unknown || boot.empty() ? random_suffix() : host + boot + ids;
  // The start is the 20th field after the program's name, which may hold anything.
  const std::string status = first_line_of(c10::str("/proc/", process, "/stat"));
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string skipped;
  for (int i = 0; i < 19; ++i) fields >> skipped;
  std::uint64_t start = 0;
  fields >> start;
  return {static_cast<unsigned>(std::hash<std::string>()(space)), process,
          static_cast<unsigned>(start & 0xFFFFFFU)};
}

std::optional<WriterOfFile> writer_named(const std::string& text) {
  if (text.size() != kWriterLength || text.find_first_not_of("0123456789abcdef") != 20)
    return std::nullopt;
  const auto number = [&](std::size_t at, std::size_t digits) {
    return static_cast<unsigned>(std::stoul(text.substr(at, digits), nullptr, 16));
  };
  return WriterOfFile{number(0, 8), number(8, 6), number(14, 6)};
}

std::string writer_text_in(const std::string& name) {
  const std::size_t start = name.rfind(kTemporaryMark) + kTemporaryMark.size();
  return name.substr(start, name.size() - start - kRandomDigits);
}

std::string stem_for(const std::filesystem::path& target) {
  return target.filename().string().substr(0, kLongestStem);
}

}  // namespace

std::filesystem::path temporary_for(const std::filesystem::path& target) {
  const WriterOfFile own = writer_here(::getpid());
  std::array<char, 32> writer{};
  std::snprintf(writer.data(), writer.size(), "%08x%06x%06x-", own.space, own.process, own.start);
  return target.parent_path() /
         c10::str(".", stem_for(target), kTemporaryMark, writer.data(), random_suffix());
}

std::optional<std::string> target_of_temporary(const std::string& name) {
  const std::size_t mark = name.rfind(kTemporaryMark);
  if (!name.starts_with('.') || mark == std::string::npos || mark == 0 ||
      name.size() < mark + kTemporaryMark.size() + kRandomDigits ||
      !is_random_suffix(name.substr(name.size() - kRandomDigits)))
    return std::nullopt;
  const std::string writer = writer_text_in(name);
  if (!writer.empty() && !writer_named(writer)) return std::nullopt;
  return name.substr(1, mark - 1);
}

bool is_abandoned_temporary(const std::string& name, const std::filesystem::path& target) {
  if (target_of_temporary(name) != stem_for(target)) return false;
  if (const std::optional<WriterOfFile> writer = writer_named(writer_text_in(name))) {
    const WriterOfFile now = writer_here(writer->process);
    if (now.space == writer->space) {
      if (now.start != 0 && writer->start != 0) return now.start != writer->start;
      return ::kill(static_cast<pid_t>(writer->process), 0) != 0 && errno == ESRCH;
    }
  }
  // Of a writer on another host, only its silence shows.
  const std::optional<struct stat> status = status_of(target.parent_path() / name, Links::keep);
  return status && std::time(nullptr) - status->st_mtime > kSecondsUntilAbandoned;
}

}  // namespace optstate::detail
