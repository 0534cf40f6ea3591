#include "support/ranks.hpp"

#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

namespace optstate::test {

Names on_ranks(int size, const std::function<void(Ranks&)>& body,
               std::chrono::milliseconds timeout) {
  const c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<c10d::HashStore>();
  Names thrown(static_cast<std::size_t>(size));
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        Ranks ranks(store, rank, size, timeout);
        body(ranks);
      } catch (const std::exception& error) {
        thrown[rank] = error.what();
      }
    });
  }
  threads.clear();
  return thrown;
}

void on_all_ranks(int size, const std::function<void(Ranks&)>& body) {
  REQUIRE(on_ranks(size, body) == Names(size));
}

std::string error_on_all_ranks(int size, const std::function<void(Ranks&)>& body) {
  const Names thrown = on_ranks(size, body);
  REQUIRE_FALSE(thrown.front().empty());
  REQUIRE(thrown == Names(size, thrown.front()));
  return thrown.front();
}

at::Tensor Slice::of(const at::Tensor& whole) const {
  at::Tensor part = whole.detach();
  for (std::int64_t dim = 0; dim < std::ssize(offsets); ++dim)
    part = part.narrow(dim, offsets[dim], sizes[dim]);
  return part.clone(at::MemoryFormat::Contiguous);
}

std::string Slice::local_name() const {
  return offsets.empty() ? name
                         : c10::str(name, "/", c10::Join("_", offsets), "/", c10::Join("_", sizes));
}

Slice chunk_of(const Named& whole, const std::string& name, int dim, int rank, int size) {
  Slice slice{name, {}, param(whole, name).sizes().vec()};
  slice.offsets.resize(slice.sizes.size());
  const std::int64_t length = slice.sizes[dim];
  const std::int64_t step = (length + size - 1) / size;
  slice.offsets[dim] = std::min(rank * step, length);
  slice.sizes[dim] = std::min(step, length - slice.offsets[dim]);
  return slice;
}

Named local_params(const Named& whole, const Slices& slices, Ranks& ranks) {
  Named local;
  for (const Slice& slice : slices) {
    const at::Tensor& tensor = param(whole, slice.name);
    local.emplace_back(slice.local_name(), slice.of(tensor).requires_grad_());
    if (!slice.offsets.empty())
      ranks.declare(local.back().second, {tensor.sizes().vec(), slice.offsets, slice.name});
  }
  return local;
}

StateDict sliced_state(const StateDict& whole, const Slices& slices) {
  StateDict state{.kind = whole.kind,
                  .version = whole.version,
                  .groups = {{.options = whole.groups.at(0).options}}};
  for (const Slice& slice : slices) {
    const Value fields = map_tensors(whole.params.at(slice.name).state,
                                     [&](const at::Tensor& tensor) { return slice.of(tensor); });
    state.params.insert(slice.local_name(), {.state = fields.as<Map>()});
    state.groups[0].params.push_back(slice.local_name());
  }
  return state;
}

}  // namespace optstate::test
