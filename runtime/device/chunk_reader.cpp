#include "device/chunk_reader.hpp"

#include <algorithm>
#include <tuple>

#include "device/arena.hpp"
#include "device/piece.hpp"
#include "device/window.hpp"
#include "state/interruption.hpp"
#include "state/pieces.hpp"

namespace optstate::detail {
namespace {

// A worker takes this much at a time, so that two rarely fault on the same huge page.
constexpr std::uint64_t kTaskBytes = 4 * kChunkBytes;

struct ChunkUse {
  const Payload* payload;
  std::uint64_t chunk_offset;
  const Block* block;
  const ReadJob* job;  // Null for a chunk that only its block's checksum needs.
};

void add_uses(const ReadJob& job, bool verify, BulkVector<ChunkUse>& uses) {
  const Payload& payload = *job.source->payload;
  const std::uint64_t begin = job.source->offset;
  const std::uint64_t end = begin + job.source->byte_span();
  const bool whole_blocks = verify && payload.checksum != Checksum::none;
  const StoredTensor& source = *job.source;
  const bool has_gaps = (job.destination.defined() || job.inspector != nullptr) &&
                        !is_dense(source.shape, source.strides);
  const auto touches = [&](const Block& run) {
    return run.offset < end && run.end() > begin && (!has_gaps || has_element_in(source, run));
  };
  auto block = std::ranges::upper_bound(payload.blocks, begin, {}, &Block::end);
  for (; begin < end && block != payload.blocks.end() && block->offset < end; ++block) {
    if (!touches(*block)) continue;
    for (std::uint64_t at = block->offset; at < block->end(); at += kChunkBytes) {
      const bool touched = touches({at, std::min(kChunkBytes, block->end() - at)});
      if (touched || whole_blocks)
        uses.push_back({&payload, at, &*block, touched ? &job : nullptr});
    }
  }
}

}  // namespace

ChunkReader::ChunkReader(BulkVector<ReadJob> jobs, Mappings mappings, bool verify, WorkOptions work)
    : jobs_(std::move(jobs)),
      mappings_(std::move(mappings)),
      verify_(verify),
      work_(std::move(work)) {
  plan();
  for (Chunk& chunk : chunks_) {
    trim(chunk);
    locate(chunk);
    total_ += chunk.size * ((is_in_pass(chunk, false) ? 1 : 0) + (is_in_pass(chunk, true) ? 1 : 0));
  }
}

void ChunkReader::plan() {
  BulkVector<ChunkUse> uses;
  uses.reserve(jobs_.size());
  for (const ReadJob& job : jobs_) {
    prefetch(ahead_of(job, jobs_).destination);
    add_uses(job, verify_, uses);
    if (job.destination.defined()) streams_.watch(job.destination);
  }
  const auto place = [](const ChunkUse& o) { return std::pair(o.payload, o.chunk_offset); };
  if (!std::ranges::is_sorted(uses, {}, place)) std::ranges::stable_sort(uses, {}, place);
  jobs_by_chunk_.reserve(uses.size());  // Chunks point into it.
  for (const ChunkUse& use : uses) {
    if (chunks_.empty() || std::pair(chunks_.back().payload, chunks_.back().offset) != place(use)) {
      if (use.payload->unpack) use.payload->unpack(*use.block);
      chunks_.push_back({use.payload, use.block, use.chunk_offset,
                         std::min(kChunkBytes, use.block->end() - use.chunk_offset)});
    }
    if (use.job != nullptr && use.job->inspector != nullptr)
      chunks_.back().inspected.push_back(use.job);
    if (use.job == nullptr || !use.job->destination.defined()) continue;
    Chunk& chunk = chunks_.back();
    jobs_by_chunk_.push_back(use.job);
    chunk.jobs = std::span(jobs_by_chunk_).last(chunk.jobs.size() + 1);
    (use.job->overwrites ? chunk.overwrites : chunk.fills_new) = true;
  }
}

// With no checksum to cover it, a rank has no use for the bytes around its slices.
void ChunkReader::trim(Chunk& chunk) {
  if (chunk.payload->checksum != Checksum::none || chunk.jobs.empty() || !chunk.inspected.empty())
    return;
  std::uint64_t begin = chunk.offset + chunk.size;
  std::uint64_t end = chunk.offset;
  for (const ReadJob* const job : chunk.jobs) {
    begin = std::min(begin, std::max(job->source->offset, chunk.offset));
    end = std::max(end, job->source->offset + job->source->byte_span());
  }
  chunk.size = std::min(end, chunk.offset + chunk.size) - begin;
  chunk.offset = begin;
}

void ChunkReader::locate(Chunk& chunk) {
  const PackedFile* const packed = chunk.payload->packed;
  chunk.file = packed ? &packed->stored() : chunk.payload->file.get();
  chunk.stored = packed ? packed->chunk_at(chunk.offset).stored : Block{chunk.offset, chunk.size};
  chunk.waits = chunk.overwrites && !chunk.is_at_hand();
}

bool ChunkReader::is_verified(const Chunk& chunk) const {
  return verify_ && chunk.payload->checksum != Checksum::none;
}

bool ChunkReader::is_in_pass(const Chunk& chunk, bool overwriting) const {
  return overwriting
             ? chunk.overwrites
             : chunk.fills_new || chunk.waits || is_verified(chunk) || !chunk.inspected.empty();
}

// The chunk's only job in this pass, if the tensor's memory is the stored bytes as they are.
const ReadJob* ChunkReader::sole_job(const Chunk& chunk, bool overwriting) {
  if (chunk.jobs.size() != 1 || chunk.jobs[0]->overwrites != overwriting) return nullptr;
  const StoredTensor& source = *chunk.jobs[0]->source;
  const bool fits = is_byte_for_byte(chunk.jobs[0]->destination, {source.dtype, source.strides}) &&
                    is_dense(source.shape, source.strides);
  return fits ? chunk.jobs[0] : nullptr;
}

// Null unless the whole chunk can be read straight into a tensor on the CPU.
std::byte* ChunkReader::place_in_tensor(const Chunk& chunk, bool overwriting) {
  const ReadJob* const job = sole_job(chunk, overwriting);
  if (job == nullptr || !job->destination.is_cpu() || chunk.offset < job->source->offset ||
      chunk.offset + chunk.size > job->source->offset + job->destination.nbytes())
    return nullptr;
  return static_cast<std::byte*>(job->destination.mutable_data_ptr()) +
         (chunk.offset - job->source->offset);
}

// Where a chunk is read to: its tensor itself, pinned memory on the way there, or a buffer.
std::span<std::byte> ChunkReader::landing_place(const Chunk& chunk, bool overwriting, Cache cache,
                                                Ring& ring) {
  std::byte* const place = place_in_tensor(chunk, overwriting);
  if (place != nullptr &&
      (cache == Cache::use || reinterpret_cast<std::uintptr_t>(place) % kBlockBytes == 0))
    return {place, chunk.size};
  const ReadJob* const job = sole_job(chunk, overwriting);
  if (job != nullptr && !job->destination.is_cpu() &&
      job->destination.nbytes() >= kLargeTensorBytes)
    return ring.lane(job->destination.device()).room(chunk.size);
  return ring.buffer(chunk.size);
}

std::span<std::byte> ChunkReader::read_local(const Chunk& chunk, bool overwriting, Cache cache,
                                             Worker& worker) const {
  if (const auto mapped = mappings_.find(chunk.file);
      chunk.jobs.empty() && mapped != mappings_.end())
    return {mapped->second->data() + chunk.offset, chunk.size};
  const std::span<std::byte> bytes = chunk.is_packed()
                                         ? worker.buffer(chunk.stored.size)
                                         : landing_place(chunk, overwriting, cache, worker.ring);
  chunk.file->read_with(cache, chunk.stored.offset, bytes);
  return bytes;
}

// Where a request is read to: its tensor, if all the bytes are that tensor's.
std::span<std::byte> ChunkReader::request_place(std::span<const Chunk> chunks, bool overwriting,
                                                std::size_t size, Worker& worker) {
  const auto is_same_tensor = [&](const Chunk& chunk) {
    return !chunk.is_packed() && place_in_tensor(chunk, overwriting) != nullptr &&
           chunk.jobs[0] == chunks[0].jobs[0];
  };
  if (!std::ranges::all_of(chunks, is_same_tensor)) return worker.buffer(size);
  return {place_in_tensor(chunks.front(), overwriting), size};
}

// With no room anywhere, the chunks stay in the store, and are fetched again.
void ChunkReader::keep(std::span<Chunk> chunks, std::span<std::byte> fetched, bool is_in_stash) {
  const std::uint64_t start = chunks.front().stored.offset;
  const std::optional<std::uint64_t> written = is_in_stash ? std::nullopt : stash_.write(fetched);
  for (Chunk& chunk : chunks) {
    if (is_in_stash) chunk.kept = &fetched[chunk.stored.offset - start];
    if (!written) continue;
    chunk.file = stash_.file();
    chunk.stored.offset += *written - start;
  }
}

void ChunkReader::run_task(const Task& task, bool overwriting, Worker& worker,
                           std::span<std::uint64_t> checksums) {
  const auto chunks = std::span(chunks_).subspan(task.begin, task.end - task.begin);
  const std::uint64_t start = chunks.front().stored.offset;
  std::span<std::byte> fetched;
  std::byte* room = nullptr;
  if (!chunks.front().is_at_hand()) {
    const std::size_t size = chunks.back().stored.end() - start;
    if (task.waits) room = stash_.memory_for(size);
    fetched = room ? std::span(room, size) : request_place(chunks, overwriting, size, worker);
    // A client may fill all requests on one thread, which must not take the page faults too.
    for (std::size_t at = 0; at < size && !overwriting; at += kBlockBytes) fetched[at] = {};
    chunks.front().file->read_with(Cache::bypass, start, fetched);
  }
  for (std::size_t i = task.begin; i < task.end; ++i) {
    Chunk& chunk = chunks_[i];
    if (!is_in_pass(chunk, overwriting)) continue;
    std::byte* const place = fetched.empty() ? chunk.kept : &fetched[chunk.stored.offset - start];
    std::span<std::byte> bytes = place ? std::span(place, chunk.stored.size)
                                       : read_local(chunk, overwriting, task.cache, worker);
    if (chunk.is_packed()) {
      const auto packed =
          std::exchange(bytes, landing_place(chunk, overwriting, Cache::use, worker.ring));
      if (!worker.unpacker) worker.unpacker.emplace();
      chunk.unpacked = worker.unpacker->unpack(packed, bytes);
    }
    if (chunk.unpacked == Unpacked::whole)
      checksums[i] = deliver(chunk, overwriting, bytes, worker.ring);
  }
  if (task.waits) keep(chunks, fetched, room != nullptr);
}

std::uint64_t ChunkReader::deliver(const Chunk& chunk, bool overwriting, std::span<std::byte> bytes,
                                   Ring& ring) const {
  for (std::size_t i = 0; i < chunk.inspected.size() && !overwriting; ++i) {
    const ReadJob& job = *chunk.inspected[i];
    visit_window(*job.source, chunk.offset, bytes,
                 [&](const Box&, const at::Tensor& part) { (*job.inspector)(part); });
  }
  const std::uint64_t checksum =
      checksum_of(is_verified(chunk) ? chunk.payload->checksum : Checksum::none, bytes);
  for (const ReadJob* const& job : chunk.jobs) {
    prefetch(ahead_of(job, chunk.jobs)->destination);
    if (job->overwrites != overwriting) continue;
    const StoredTensor& source = *job->source;
    if (!is_dense(source.shape, source.strides)) {
      visit_window(source, chunk.offset, bytes, [&](const Box& box, const at::Tensor& part) {
        ring.copy(view_of(job->destination, box), part);
      });
      continue;
    }
    const std::uint64_t size =
        static_cast<std::uint64_t>(job->destination.numel()) * c10::elementSize(source.dtype);
    const std::uint64_t begin = std::max(chunk.offset, source.offset);
    const std::uint64_t end = std::min(chunk.offset + chunk.size, source.offset + size);
    copy_piece(Direction::into_tensor, job->destination, {source.dtype, source.strides},
               begin - source.offset, bytes.subspan(begin - chunk.offset, end - begin), ring);
  }
  return checksum;
}

bool ChunkReader::continues(const Task& task, const Chunk& chunk) const {
  const Chunk& first = chunks_[task.begin];
  const Chunk& last = chunks_[task.end - 1];
  if (first.is_at_hand() || chunk.is_at_hand())
    return first.is_at_hand() && chunk.is_at_hand() && task.bytes < kTaskBytes;
  return chunk.payload == first.payload && task.bytes < 2 * kRequestBytes &&
         chunk.stored.offset <= last.stored.end() + kRequestGapBytes &&
         chunk.stored.end() <= first.stored.offset + kRequestBytes;
}

std::vector<std::uint64_t> ChunkReader::run_pass(bool overwriting) {
  std::vector<Task> tasks;
  std::uint64_t bytes = 0;
  Bound bound = Bound::by_cpu;
  for (std::size_t i = 0; i < chunks_.size(); ++i) {
    const Chunk& chunk = chunks_[i];
    if (!is_in_pass(chunk, overwriting)) continue;
    if (tasks.empty() || !continues(tasks.back(), chunk)) {
      const File* const local = chunk.file->local();
      // What is read again soon should stay cached; what is cold and read once need not.
      const bool cold =
          local != nullptr && total_ > kTaskBytes && !local->is_cached(chunk.stored.end() - 1);
      const bool read_again = chunk.overwrites && !overwriting;
      tasks.push_back({i, i, 0, cold && !read_again ? Cache::bypass : Cache::use});
      bound = std::max(bound, !chunk.is_at_hand() ? Bound::by_network
                                                  : (cold ? Bound::by_storage : Bound::by_cpu));
    }
    tasks.back().end = i + 1;
    tasks.back().bytes += chunk.size;
    tasks.back().waits |= chunk.waits && !overwriting;
    bytes += chunk.size;
  }
  // New tensors need their memory, so the stash gets only what they leave.
  std::ranges::stable_partition(tasks, [](const Task& task) { return !task.waits; });

  std::vector<std::uint64_t> checksums(chunks_.size());
  run_workers(tasks.size(), bound, work_, done_, total_, [&](TaskQueue& queue) {
    Worker worker{Ring(streams_, tasks.size() > 2)};
    for (auto next = queue.next(0); next; next = queue.next(tasks[*next].bytes))
      run_task(tasks[*next], overwriting, worker, checksums);
    worker.ring.drain();
  });
  done_ += bytes;
  return checksums;
}

std::vector<Damage> ChunkReader::read() {
  const std::vector<std::uint64_t> checksums = run_pass(false);
  std::vector<Damage> damage;
  std::uint64_t so_far = 0;
  for (std::size_t i = 0; i < chunks_.size(); ++i) {
    Chunk& chunk = chunks_[i];
    chunk.checksum = checksums[i];
    if (chunk.unpacked != Unpacked::whole)
      damage.push_back({chunk.payload, *chunk.block, chunk.unpacked});
    if (!is_verified(chunk) || chunk.unpacked != Unpacked::whole) continue;
    const Block& block = *chunk.block;
    so_far = chunk.offset == block.offset ? chunk.checksum
                                          : join_crc32(so_far, chunk.checksum, chunk.size);
    if (chunk.offset + chunk.size == block.end() && so_far != block.checksum) {
      damage.push_back({chunk.payload, block});
    }
  }
  return damage;
}

std::vector<Damage> ChunkReader::overwrite() {
  // Stopping now would leave the live tensors half written, so the callback has no say.
  if (work_.progress) {
    work_.progress = [report = std::move(work_.progress)](std::uint64_t done, std::uint64_t total) {
      try {
        report(done, total);
      } catch (const Interrupted&) {
        put_off_interruption();
      } catch (...) {  // NOLINT(bugprone-empty-catch)
      }
      return true;
    };
  }
  const std::vector<std::uint64_t> checksums = run_pass(true);
  std::vector<Damage> damage;
  for (std::size_t i = 0; i < chunks_.size(); ++i) {
    const Chunk& chunk = chunks_[i];
    if (chunk.overwrites && (checksums[i] != chunk.checksum || chunk.unpacked != Unpacked::whole)) {
      damage.push_back({chunk.payload, {chunk.offset, chunk.size}});
    }
  }
  return damage;
}

}  // namespace optstate::detail
