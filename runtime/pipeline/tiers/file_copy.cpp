#include "pipeline/tiers/file_copy.hpp"

#include "device/transfer.hpp"
#include "formats/native/native.hpp"
#include "state/walk.hpp"

namespace optstate::detail {

void copy_bytes(const Input& from, const Location& to) {
  const std::uint64_t size = from.size();
  const std::uint64_t pieces = round_up(size, kRequestBytes) / kRequestBytes;
  to.replace(size, [&](Output& file) {
    // A peer has one thread that answers, which two requests keep busy.
    const WorkOptions work{.max_threads = from.local() != nullptr ? 0 : 2};
    const Bound bound = bound_for(file, Bound::by_storage);
    run_workers(pieces, bound, work, 0, size, [&](TaskQueue& queue) {
      const Mapping buffer(kRequestBytes);
      if (pieces > 1) buffer.use_huge_pages(kRequestBytes);
      while (const std::optional<std::size_t> piece = queue.next(0)) {
        const std::uint64_t offset = *piece * kRequestBytes;
        const std::span bytes(buffer.data(), std::min(kRequestBytes, size - offset));
        from.read_with(Cache::bypass, offset, bytes);
        file.write_with(cache_for_writing(size), offset, bytes);
      }
    });
  });
}

void verify_file(const Location& folder, const std::string& name) {
  naming_file(name, [&] {
    Transfer transfer(LoadMode::direct, /*verify=*/true, {});
    visit_tensors(read_native(folder.open_part(name)), [&](const Trail&, const Value& tensor) {
      if (tensor.is<Stored>()) transfer.verify(tensor.as<Stored>());
    });
    for (const Damage& damage : transfer.read()) raise(damage_problem(damage, "a tensor"));
  });
}

}  // namespace optstate::detail
