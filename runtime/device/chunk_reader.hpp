// Reads stored tensors in parallel, chunk by chunk, checksumming each chunk while it is in cache.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "device/ring.hpp"
#include "state/bulk_vector.hpp"
#include "state/tensor_info.hpp"
#include "storage/packed_file.hpp"
#include "storage/stash.hpp"
#include "storage/workers.hpp"

namespace optstate::detail {

/// Is shown each element of a tensor once, in parts, on any thread.
using Inspector = std::function<void(const at::Tensor& part)>;

struct ReadJob {
  Stored source;  // In one place. With a destination, dense or a window (window.hpp).
  /// Of the same shape, with any strides, dtype and device. Undefined to verify only.
  at::Tensor destination{};
  /// A live tensor, which is not written until every checksum has passed.
  bool overwrites = false;
  /// For a job with no destination, whose source is a window.
  const Inspector* inspector = nullptr;
};

struct Damage {
  const Payload* payload;
  Block block;
  Unpacked fault = Unpacked::wrong_checksum;
};

using Mappings = std::map<const Input*, std::shared_ptr<Mapping>>;

class ChunkReader {
 public:
  /// Bytes that are only verified are read through `mappings`, where there is one: the pages are
  /// about to be used there anyway.
  ChunkReader(BulkVector<ReadJob> jobs, Mappings mappings, bool verify, WorkOptions work);

  /// Fills the destinations that are new, and verifies the bytes of all.
  std::vector<Damage> read();
  /// Fills the live ones. Returns the chunks that differ from what read() saw.
  std::vector<Damage> overwrite();

 private:
  struct Chunk {
    const Payload* payload;
    const Block* block;
    std::uint64_t offset;
    std::uint64_t size;
    std::span<const ReadJob* const> jobs{};
    std::vector<const ReadJob*> inspected{};
    bool fills_new = false;
    bool overwrites = false;
    std::uint64_t checksum = 0;
    Unpacked unpacked = Unpacked::whole;

    /// Where its bytes are stored, which is in the stash's file once they have gone there.
    const Input* file = nullptr;
    Block stored{};
    /// It comes from a store and goes to a live tensor, so it waits in the stash between the
    /// passes. It is then fetched once, and no request can fail in mid-overwrite.
    bool waits = false;
    std::byte* kept = nullptr;  // In the stash's memory.

    bool is_packed() const { return stored.size < size; }
    bool is_at_hand() const { return kept != nullptr || file->local() != nullptr; }
  };

  /// Chunks that one worker takes at a time. From a store, they are one request.
  struct Task {
    std::size_t begin;
    std::size_t end;
    std::uint64_t bytes;
    Cache cache;
    bool waits = false;
  };

  struct Worker {
    Ring ring;
    std::optional<Mapping> request{};
    std::optional<Unpacker> unpacker{};

    std::span<std::byte> buffer(std::size_t size) {
      return {(request ? *request : request.emplace(kRequestBytes)).data(), size};
    }
  };

  void plan();
  static void trim(Chunk& chunk);
  static void locate(Chunk& chunk);
  bool continues(const Task& task, const Chunk& chunk) const;
  bool is_verified(const Chunk& chunk) const;
  bool is_in_pass(const Chunk& chunk, bool overwriting) const;
  std::vector<std::uint64_t> run_pass(bool overwriting);
  static const ReadJob* sole_job(const Chunk& chunk, bool overwriting);
  static std::byte* place_in_tensor(const Chunk& chunk, bool overwriting);
  static std::span<std::byte> landing_place(const Chunk& chunk, bool overwriting, Cache cache,
                                            Ring& ring);
  std::span<std::byte> read_local(const Chunk& chunk, bool overwriting, Cache cache,
                                  Worker& worker) const;
  static std::span<std::byte> request_place(std::span<const Chunk> chunks, bool overwriting,
                                            std::size_t size, Worker& worker);
  void keep(std::span<Chunk> chunks, std::span<std::byte> fetched, bool is_in_stash);
  void run_task(const Task& task, bool overwriting, Worker& worker,
                std::span<std::uint64_t> checksums);
  /// Gives the chunk's bytes to all that want them, and returns their checksum.
  std::uint64_t deliver(const Chunk& chunk, bool overwriting, std::span<std::byte> bytes,
                        Ring& ring) const;

  BulkVector<ReadJob> jobs_;
  Mappings mappings_;
  bool verify_;
  WorkOptions work_;
  Streams streams_;
  std::vector<const ReadJob*> jobs_by_chunk_;
  std::vector<Chunk> chunks_;
  Stash stash_;
  std::uint64_t done_ = 0;
  std::uint64_t total_ = 0;
};

}  // namespace optstate::detail
