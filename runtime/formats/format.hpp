// What the engine knows of a format. To add one, add its row to the table in format.cpp.
#pragma once

#include <array>
#include <span>

#include "formats/labels.hpp"
#include "state/document.hpp"
#include "storage/file_set.hpp"
#include "storage/workers.hpp"

namespace optstate::detail {

/// What becomes of a dict that is shaped like an optimizer's state_dict().
enum class OptimizerDicts : std::uint8_t { to_tables, as_saved };

/// Writes a checkpoint, durably and atomically.
using Write = std::function<void(const WorkOptions&)>;

struct Format {
  struct ToRead {
    Location location;
    std::shared_ptr<Input> file;  // Null for a directory.
    OptimizerDicts dicts;
  };
  struct ToWrite {
    Location location;
    Document document;
    Labels labels;
  };

  std::string_view name;
  /// A file is told by up to 64 bytes from its start, and a directory by its index. With both,
  /// the path may also be that of the index.
  bool (*has_magic)(std::string_view start) = nullptr;
  bool (*has_index)(const Location& directory) = nullptr;
  const SetLayout* set = nullptr;
  Document (*read)(const ToRead&) = nullptr;

  /// How a save asks for it. A format that none can ask for has no writer.
  FileFormat option = FileFormat::automatic;
  std::array<std::string_view, 4> extensions{};
  Write (*writer)(ToWrite&&) = nullptr;

  bool holds_labels = false;
  /// Whether its usual writer turns integer keys into text.
  bool keys_are_text = false;

  bool is_directory() const { return set != nullptr; }
  bool operator==(const Format& other) const { return name == other.name; }

  /// optstate's own, for one process and for ranks.
  static const Format native;
  static const Format sharded;
};

/// In the order in which they are tried on a checkpoint.
std::span<const Format> all_formats();

}  // namespace optstate::detail
