// One rank's use of a c10d::Store.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "optstate/error.hpp"
#include "optstate/ranks.hpp"

namespace optstate::detail {

/// Thread-safe. It polls and never blocks in the store, whose client serves one call at a time.
struct Connection {
  Connection(const c10::intrusive_ptr<c10d::Store>& store, int own_rank, int rank_count,
             std::chrono::milliseconds patience);
  ~Connection();

  /// Keys are under a prefix that only this run has. Each throws Error if the store fails.
  bool has(const std::string& key) const;
  /// Of any size.
  void put(const std::string& key, const std::string& bytes) const;
  /// Removes what it returns. The key must exist.
  std::string take(const std::string& key) const;
  /// Sets the key unless it exists, and returns what it holds.
  std::string propose(const std::string& key, const std::string& bytes) const;
  std::int64_t add(const std::string& key, std::int64_t amount) const;
  void erase(const std::string& key) const;

  /// Agrees on the prefix. torchrun keeps its store across restarts, old keys included.
  void join();

  int rank;
  int size;
  std::chrono::milliseconds timeout;
  std::atomic<std::uint64_t> operations = 0;

 private:
  struct Client;
  std::unique_ptr<Client> client_;
  std::string prefix_ = "optstate/";
};

/// Asks `is_done` until it says yes, less often as time passes. False if the time runs out.
bool poll_for(std::chrono::milliseconds patience, const std::function<bool()>& is_done);

/// "rank 2", "ranks 0, 3 and 5"
std::string ranks_text(const std::vector<int>& ranks);

Problem silence_of(const std::vector<int>& ranks, std::chrono::milliseconds timeout);

}  // namespace optstate::detail
