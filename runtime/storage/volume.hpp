// A Storage with what the engine asks beyond the public interface.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "storage/output.hpp"

namespace optstate::detail {

class OpenFiles;

enum class Links : std::uint8_t { follow, keep };
/// A part belongs to a checkpoint only once an index names it. Scratch is read by other ranks and
/// then removed, so it need not be durable.
enum class FileRole : std::uint8_t { whole, part, scratch };

/// Location states each contract. The defaults need only the functions of Storage, and so serve
/// any store. The local disk overrides what it does better.
class Volume : public Storage {
 public:
  using Name = std::filesystem::path;
  /// Each with whether it is a directory, if the listing tells.
  using Children = std::map<std::string, std::optional<bool>>;

  struct Traits {
    bool can_map = false;
    bool is_cheap_to_ask = false;
    /// Whether a write that has failed can never take effect later.
    bool fails_for_good = false;
  };
  virtual Traits traits() const { return {}; }

  virtual Name absolute(const Name& name) { return name; }
  virtual std::string identity(const Name& name) = 0;

  virtual std::optional<std::uint64_t> file_size(const Name& name);
  virtual bool is_taken(const Name& name) { return file_size(name).has_value(); }
  virtual bool is_directory(const Name& name, Links links);
  virtual Children children(const Name& directory);

  virtual std::shared_ptr<Input> input(const Name& name);
  virtual std::shared_ptr<Input> input_if_there(const Name& name,
                                                const std::shared_ptr<OpenFiles>& pool);
  virtual std::unique_ptr<Output> output(const Name& name, std::uint64_t size, Sized sized,
                                         FileRole role);

  virtual void make_directory(const Name& name);
  virtual void sync_directory(const Name& /*name*/) {}
  virtual void sync_file(const Name& /*name*/) {}
  virtual bool move(const Name& from, const Name& to);
};

/// Null is the local disk. The result owns the storage only if another shared_ptr does.
std::shared_ptr<Volume> volume_of(Storage* storage);

}  // namespace optstate::detail
