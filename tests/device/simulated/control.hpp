// A simulated accelerator for tests: two devices named "sim", on libtorch's PrivateUse1 hooks.
//
// Its memory cannot be read from the host. Queued work runs on each stream's own thread, and only
// once somebody waits for it. Like CUDA, it refuses an operator on mixed devices, and allocates for
// a transfer that is cast or strided. These functions have C names, so that Python can call them.
#pragma once

#include <cstdint>

extern "C" {

/// Registers it as the process's accelerator. May be called again.
void simulated_enable();

/// Counters, by device, or summed for device -1:
///   calls, syncs, queries, allocations, transfers, bytes_in, bytes_out, streams (from the pool),
///   unpinned (transfers from or to pageable memory), pending (queued work), memory, peak_memory;
///   and for the host, pinned, peak_pinned, threads (that made a transfer) and peak_busy (threads
///   in a wait that spins on CUDA).
std::int64_t simulated_count(const char* name, int device);
/// Zeroes the counts, and lowers each peak to the present figure.
void simulated_reset();

/// Settings: capacity (bytes on each device; 0 is no limit), pause (milliseconds in which only
/// default streams run), and two faults that show that a test can fail: skip_event_waits and
/// skip_stream_waits.
void simulated_set(const char* name, std::int64_t value);
}
