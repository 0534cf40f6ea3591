// Reading the local folders of other nodes, through a backend of torch.distributed.
#pragma once

#include <chrono>
#include <mutex>
#include <thread>

#include "optstate/ranks.hpp"
#include "storage/location.hpp"

namespace c10d {
class Backend;
}

namespace optstate::detail {

/// A thread answers the other ranks for as long as this exists. Thread-safe.
class Peers {
 public:
  /// All ranks give the same `word`, which keeps apart those that use one backend in turn.
  Peers(std::shared_ptr<c10d::Backend> backend, const Ranks& ranks, const std::string& word,
        Location folder);
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  ~Peers();

  /// A file in that rank's folder, or null. It borrows this object. Bytes that the other rank
  /// cannot read come as zeros, so a reader must verify them.
  std::shared_ptr<Input> open(int rank, const std::string& name);

 private:
  struct Request;
  struct Listening;
  class Remote;

  void ask(int rank, Request request, std::span<std::byte> reply);
  void serve();
  void answer(int rank, const Request& request, std::vector<std::byte>& reply);

  std::shared_ptr<c10d::Backend> backend_;
  std::chrono::milliseconds timeout_;
  int request_tag_;
  Location folder_;
  std::mutex mutex_;  // A backend takes one call at a time.
  bool is_stopping_ = false;
  std::unique_ptr<Listening> listening_;
  std::thread thread_;
};

}  // namespace optstate::detail
