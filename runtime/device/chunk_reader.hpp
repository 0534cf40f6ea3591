// Reads stored tensors in parallel, chunk by chunk, checksumming each chunk while it is in cache.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "device/ring.hpp"
#include "state/bulk_vector.hpp"
#include "state/tensor_info.hpp"
#include "storage/payload.hpp"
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
    std::byte* kept = nullptr;  // Where its bytes wait between the passes, if they do.
  };

  /// Chunks that one worker takes at a time. From a store, they are one request.
  struct Task {
    std::size_t begin;
    std::size_t end;
    std::uint64_t bytes;
    Cache cache;
  };

  void plan();
  static void trim(Chunk& chunk);
  void keep_if_few();
  bool continues(const Task& task, const Chunk& chunk) const;
  bool is_verified(const Chunk& chunk) const;
  bool is_in_pass(const Chunk& chunk, bool overwriting) const;
  std::vector<std::uint64_t> run_pass(bool overwriting);
  static const ReadJob* sole_job(const Chunk& chunk, bool overwriting);
  static std::byte* place_in_tensor(const Chunk& chunk, bool overwriting);
  static std::span<std::byte> landing_place(const Chunk& chunk, bool overwriting, Cache cache,
                                            Ring& ring);
  std::span<std::byte> read_local(const Chunk& chunk, bool overwriting, Cache cache,
                                  Ring& ring) const;
  std::byte* read_remote(const Task& task, bool overwriting, std::optional<Mapping>& buffer) const;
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
  std::optional<Mapping> kept_;
  std::uint64_t done_ = 0;
  std::uint64_t total_ = 0;
};

}  // namespace optstate::detail
