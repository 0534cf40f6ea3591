// Where checkpoints are kept, if not on the local disk: `{.storage = &storage}` in any options.
//
// Names are flat, as in an object store, and `/` only groups them. Every function may be called
// from several threads at once. Each reports failure by throwing: an Error keeps its code, and any
// other std::exception becomes Code::io with its text, which must therefore hold no credentials.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace optstate {

/// One version of a stored object.
class Source {
 public:
  virtual ~Source() = default;

  virtual std::uint64_t size() const = 0;
  /// Fills all of `out`, which ends inside the object. If the object has been replaced or removed
  /// since it was opened, this gives the old bytes or throws, ideally Code::busy.
  virtual void read(std::uint64_t offset, std::span<std::byte> out) const = 0;
  /// If read() cannot tell that cheaply, this throws in its place. It is called after each series
  /// of reads, before their bytes are trusted.
  virtual void require_unchanged() const {}
};

/// An object that is being written. If it is destroyed before publish(), it leaves no trace.
class Sink {
 public:
  virtual ~Sink() = default;

  /// About eight parts are in memory at a time.
  virtual std::uint64_t part_size() const { return std::uint64_t{8} << 20U; }
  /// Whether parts must come one at a time, in order. Tensors are then read twice, since some
  /// checksums stand before them.
  virtual bool is_sequential() const { return false; }
  /// Whether publish() makes sure by itself that the store has the new object. If not, optstate
  /// opens the object afterwards, and compares its size and both of its ends.
  virtual bool confirms_itself() const { return false; }

  /// Gets each part once, at a multiple of part_size(). Only the last may be shorter than that.
  virtual void write(std::uint64_t offset, std::span<const std::byte> part) = 0;
  /// Makes the whole object visible and durable, in place of any other of its name. If this
  /// throws, the name has the whole old object or the whole new one.
  virtual void publish() = 0;
};

/// Options borrow it: it must outlive the call, and any background save or CheckpointDirectory
/// that it was given to. If a std::shared_ptr owns it, those keep it alive themselves.
class Storage : public std::enable_shared_from_this<Storage> {
 public:
  virtual ~Storage() = default;

  /// Returns null if the object does not exist. If that cannot be found out, it must throw.
  virtual std::shared_ptr<Source> open(const std::string& name) = 0;
  virtual std::unique_ptr<Sink> create(const std::string& name, std::uint64_t size) = 0;
  /// Lists `directory` one level deep: for `d/a`, `d/b/x` and `d/b/y`, list("d") gives `a` and
  /// `b/`. The result must not come from a cache. If the listing fails, it must throw and not be
  /// empty.
  virtual std::vector<std::string> list(const std::string& directory) = 0;
  /// Removing an object that does not exist is not an error. A name that ends in `/` is a
  /// directory, which a storage that has real ones should remove if it is empty.
  virtual void remove(const std::string& name) = 0;

  /// Makes the caller the directory's only writer while it holds the result, or throws Code::busy.
  /// Subdirectories have locks of their own. If this returns null, a second writer goes unnoticed.
  virtual std::shared_ptr<void> lock(const std::string& /*directory*/) { return nullptr; }

  /// As create(), for an object that ends with its last part, after at most `most` bytes. The sink
  /// must not be sequential. If this returns null, a compressed save first reads and compresses its
  /// tensors only to learn their size.
  virtual std::unique_ptr<Sink> create_up_to(const std::string& /*name*/, std::uint64_t /*most*/) {
    return nullptr;
  }
};

/// Keeps objects in this process's memory, until they are removed or it is destroyed.
std::shared_ptr<Storage> memory_storage();

/// The default, whose names are paths. It is here for a Storage that passes calls on.
Storage& local_storage();

/// Tests a Storage against the contracts above, and by saving and loading in each format. Uses a
/// few parts' worth of bytes under `directory`, which must be empty, and removes them. Throws an
/// Error that lists each broken contract.
void check_storage(Storage& storage, const std::string& directory);

}  // namespace optstate
