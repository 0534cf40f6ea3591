// One rank's use of a c10d::Store.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "optstate/error.hpp"
#include "optstate/ranks.hpp"

namespace optstate::detail {

inline constexpr std::size_t kLargestStoreValue = std::size_t{4} << 20U;  // TCPStore takes 8 MiB.

struct EarlierSave;

/// Thread-safe. A store's client serves one call at a time, so this has a client of its own where
/// it can, and polls: it never blocks there.
struct Connection {
  Connection(const c10::intrusive_ptr<c10d::Store>& store, int own_rank, int rank_count,
             std::chrono::milliseconds patience);
  ~Connection();

  /// Keys are under a prefix that only this run has. Each throws Error if the store fails.
  bool has(const std::string& key) const;
  /// Empty if all exist.
  std::span<const std::string> without_leading_present(std::span<const std::string> keys) const;
  /// Of any size.
  void put(const std::string& key, const std::string& bytes) const;
  /// What put() set. The keys must exist.
  std::vector<std::string> get(const std::vector<std::string>& keys) const;
  /// Removes what it returns.
  std::string take(const std::string& key) const;
  /// Sets the key unless it exists, and returns what it holds.
  std::string propose(const std::string& key, const std::string& bytes) const;
  std::int64_t add(const std::string& key, std::int64_t amount) const;
  /// `value_size` is that of what put() set.
  void erase(const std::string& key, std::size_t value_size = 0) const;

  /// Asks `is_done` until it says yes, less often as time passes. False if the timeout, or any less
  /// `patience`, runs out. It can be interrupted.
  bool poll(const std::function<bool()>& is_done,
            std::chrono::milliseconds patience = std::chrono::milliseconds::max()) const;

  /// The keys under `name`, for a further connection.
  c10::intrusive_ptr<c10d::Store> store_under(const std::string& name) const;

  /// Agrees on the prefix. torchrun keeps its store across restarts, old keys included.
  void join();

  int rank;
  int size;
  std::chrono::milliseconds timeout;
  std::atomic<std::uint64_t> calls = 0;
  std::atomic<bool> was_late = false;

  /// By the names of their entries. A save takes its own out while it plans.
  std::map<std::string, std::shared_ptr<EarlierSave>> earlier_saves;
  std::mutex earlier_saves_mutex;

  /// How many meetings of each name this rank has come to.
  std::map<std::string, std::int64_t> meetings;
  std::mutex meetings_mutex;

 private:
  struct Client;
  std::unique_ptr<Client> client_;
  std::string prefix_ = "optstate/";
};

/// "rank 2", "ranks 0, 3 and 5"
std::string ranks_text(const std::vector<int>& ranks);

Problem silence_of(const std::vector<int>& ranks, std::chrono::milliseconds timeout);

}  // namespace optstate::detail
