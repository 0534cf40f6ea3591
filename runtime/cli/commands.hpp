// The subcommands of `optstate`. Each returns the exit status, or throws Error for bad input.
#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "optstate/options.hpp"
#include "optstate/schema.hpp"
#include "storage/location.hpp"

namespace optstate::cli {

inline constexpr int kFine = 0;
inline constexpr int kBadInput = 1;
inline constexpr int kWrongUsage = 2;

struct Arguments {
  detail::Location input;
  detail::Location second;               // diff's other file, or the output of convert and average.
  std::vector<detail::Location> inputs;  // For average.
  std::string key;
  std::string kind;
  std::vector<Schema> schemas;
  std::filesystem::path names_file;
  Renames renames;
  FileFormat format = FileFormat::automatic;
  std::optional<at::ScalarType> dtype;
  std::optional<std::uint64_t> max_shard_size;
  std::string field;
  std::size_t top = 10;
  /// Draws the JSON of a history. Empty unless a picture is wanted.
  std::function<void(const std::string&)> plot;
  bool json = false;
  bool finite = false;
  bool stats = false;
  bool compress = false;

  /// Prints to stderr, unless another input had the same note.
  void note(const std::string& text) const;
  mutable std::set<std::string> noted;
};

int inspect(const Arguments& arguments);
int verify(const Arguments& arguments);
int diff(const Arguments& arguments);
int convert(const Arguments& arguments);
int export_folder(const Arguments& arguments);
int average(const Arguments& arguments);
int history(const Arguments& arguments);

/// A CheckpointDirectory's, which inspect and verify take as a whole.
bool is_run_directory(const detail::Location& path);
int inspect_run(const Arguments& arguments);
int verify_run(const Arguments& arguments);

/// Of a file, or of the files in a folder.
std::uint64_t stored_size(const detail::Location& path);

/// The first two, for a folder that attach() wrote.
bool is_attached_folder(const detail::Location& path);
int inspect_attached(const Arguments& arguments);
int verify_attached(const Arguments& arguments);

struct Verdict {
  bool has_checksums = false;
  std::string optimizers;  // A line for each, which starts with its line break.
};
/// What verify finds in one checkpoint. Throws Error unless it is valid.
Verdict verdict_on(const Arguments& arguments);

/// What the Python module can do for the commands, and the bare program cannot.
struct Host {
  /// Says where a checkpoint's name on the command line leads.
  std::function<detail::Location(const std::string&)> locate = [](const std::string& path) {
    return detail::Location(path);
  };
  /// Throws unless `plot` has what it needs.
  std::function<void()> prepare_plot{};
  /// Draws the JSON of a history into a file.
  std::function<void(const std::string&, const std::filesystem::path&)> plot{};
};

/// The whole program. It prints its own errors.
int run(int argc, const char* const* argv, const Host& host);

}  // namespace optstate::cli
