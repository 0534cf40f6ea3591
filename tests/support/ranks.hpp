// Ranks as threads of the test's own process, and trainers that hold shards.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "support/support.hpp"

namespace optstate::test {

/// Runs `body` on each rank, and returns what each threw: the text of an Error, or nothing.
/// Catch's assertions are not for these threads.
Names on_ranks(int size, const std::function<void(Ranks&)>& body,
               std::chrono::milliseconds timeout = std::chrono::seconds(60));
/// Fails the test if any rank throws.
void on_all_ranks(int size, const std::function<void(Ranks&)>& body);
/// Fails the test unless all ranks throw the same Error. Returns its text.
std::string error_on_all_ranks(int size, const std::function<void(Ranks&)>& body);

struct Slice {
  std::string name;
  std::vector<std::int64_t> offsets{};  // Empty for the whole tensor, undeclared.
  std::vector<std::int64_t> sizes{};

  at::Tensor of(const at::Tensor& whole) const;
  std::string local_name() const;
};
using Slices = std::vector<Slice>;

/// As torch.chunk() cuts dimension `dim`, so the last ranks may get nothing.
Slice chunk_of(const Named& whole, const std::string& name, int dim, int rank, int size);

/// New leaves with the slices' values, declared to `ranks`.
Named local_params(const Named& whole, const Slices& slices, Ranks& ranks);

/// `whole`, whose tensors have their parameter's shape, cut by plain slicing.
StateDict sliced_state(const StateDict& whole, const Slices& slices);

}  // namespace optstate::test
