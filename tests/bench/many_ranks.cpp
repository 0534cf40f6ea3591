// Simulates a save of 1,000 parameters by many ranks, one after another, and times what rank 0 and
// one loading rank have to do. No two parameters are cut alike, which is the index's worst case.
//
//   bench_many_ranks DIRECTORY [RANKS]
#include <malloc.h>
#include <torch/torch.h>
#include <unistd.h>

#include <fstream>
#include <iostream>
#include <optstate/optstate.hpp>
#include <set>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "formats/native/native.hpp"
#include "formats/sharded/sharded_files.hpp"
#include "sharding/claims.hpp"
#include "sharding/local_view.hpp"
#include "sharding/save_plan.hpp"
#include "sharding/share.hpp"
#include "storage/posix/os.hpp"

namespace optstate {
namespace {

namespace fs = std::filesystem;

struct Rank {
  Rank(std::int64_t rank, std::int64_t size) {
    for (std::int64_t i = 0; i < 1000; ++i) {
      const std::int64_t rows = (2 * size) + i;
      const std::int64_t first = rows * rank / size;
      params.items.emplace_back(
          c10::str("layers.", i, ".weight"),
          at::empty({(rows * (rank + 1) / size) - first, 4}).requires_grad_());
      ranks.declare(params.items.back().second, {{rows, 4}, {first, 0}});
    }
  }

  detail::Share share() const {
    Keyed optimizer = make_keyed<torch::optim::AdamW>(params, torch::optim::AdamWOptions());
    optimizer.init_state();
    return {{{"", detail::table_of(optimizer.state_dict())}},
            {{"", detail::Split::by_param, detail::live_tensors(params, &ranks)}}};
  }

  Ranks ranks{{}, 0, 1};
  NamedTensors params;
};

// Prints the seconds that `action` takes, and by how much it raises the memory in use.
void measure(const std::string& what, const std::function<void()>& action) {
  const auto mebibytes = [](const char* field) {
    std::ifstream status("/proc/self/status");
    std::string word;
    while (status >> word && word != field) {
    }
    double kibibytes = 0;
    status >> kibibytes;
    return std::lround(kibibytes / 1024);
  };
  ::malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << 5;  // Resets the peak.
  const long before = mebibytes("VmRSS:");
  const auto start = std::chrono::steady_clock::now();
  action();
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  std::cout << what << ": " << took.count() << " s, " << mebibytes("VmHWM:") - before << " MiB\n";
}

std::string traffic(const std::vector<std::string>& messages) {
  std::size_t bytes = 0;
  for (const std::string& message : messages) bytes += message.size();
  return c10::str(", from ", bytes / 1000, " kB of messages");
}

void simulate_saves(const fs::path& directory, int size) {
  const std::string id = detail::random_suffix();
  std::vector<std::string> offers;
  detail::Numbers checksums;
  detail::Offer offer;
  for (int rank = 0; rank < size; ++rank) {
    const detail::Share share = Rank(rank, size).share();
    offer = {.layout = share.layout(), .options = share.options()};
    offers.push_back(detail::encode_message(offer));
    const detail::NativeImage image(share.document({}, {}));
    checksums.push_back(static_cast<std::int64_t>(
        image.replace(directory / detail::rank_file_name(rank, id), {}).checksum));
  }
  ::sync();
  const std::vector fingerprints(size, detail::encode_message(detail::Fingerprints()));
  detail::SavePlan plan;
  for (const std::string which : {"the first", "a later"}) {
    measure("rank 0 plans and commits " + which + " save" + traffic(offers), [&] {
      offer.plan = plan.take_offers({offers}).front().plan;
      detail::write_shard_manifest(
          directory, plan.assign_writers({fingerprints}, id).index.finish(id, checksums));
    });
    offer.layout.clear();
    offers.assign(size, detail::encode_message(offer));
  }
  std::cout << "the manifest has " << fs::file_size(directory / detail::kShardManifest) / 1000
            << " kB\n";
}

void simulate_claims(const fs::path& directory, int size) {
  detail::ShardedSource source(detail::open_checkpoint(directory));
  const detail::SavedEntry saved(source, "");
  const LoadOptions options;
  std::vector<std::string> claims;
  for (int rank = 0; rank < size; ++rank) {
    const Rank loader(rank, size);
    const std::vector<detail::LiveTensor> live = detail::live_tensors(loader.params, &loader.ranks);
    detail::Loader own{rank, size, options, detail::Renamer(options.renames), false};
    const detail::LocalView view(saved, live, nullptr, own);
    claims.push_back(detail::encode_message(detail::Claim{.entries = {{"", 1000, view.claims()}}}));
  }
  measure("rank 0 checks a load's cover" + traffic(claims),
          [&] { TORCH_CHECK(detail::cover_of({claims}, false).covers.front().faults.empty()); });
}

void time_one_loader(const fs::path& directory, int size) {
  struct Counting : detail::Os {
    int open(const char* path, int flags, mode_t mode) override {
      opened.insert(path);
      return Os::open(path, flags, mode);
    }
    std::set<std::string> opened;
  } os;
  // One of half as many ranks, so it needs two or three files for each parameter.
  Rank loader(0, size);
  loader.params.items.clear();
  for (std::int64_t i = 0; i < 1000; ++i) {
    const std::int64_t rows = (2 * size) + i;
    loader.params.items.emplace_back(c10::str("layers.", i, ".weight"),
                                     at::empty({rows * 2 / size, 4}).requires_grad_());
    loader.ranks.declare(loader.params.items.back().second, {{rows, 4}, {rows / 3, 0}});
  }
  Keyed optimizer = make_keyed<torch::optim::AdamW>(loader.params, torch::optim::AdamWOptions());
  const detail::ScopedOs scoped(os);
  measure("one rank plans its load", [&] {
    load(directory, optimizer, {.dry_run = true, .allow_unexpected = true, .ranks = &loader.ranks});
  });
  std::cout << "it opens the manifest and " << os.opened.size() - 1 << " of " << size << " files\n";
}

}  // namespace
}  // namespace optstate

int main(int argc, char** argv) {
  try {
    namespace fs = std::filesystem;
    const fs::path directory = std::vector<std::string>(argv, argv + argc).at(1);
    const int size = argc > 2 ? std::stoi(argv[2]) : 1024;
    if (!fs::create_directory(directory)) throw std::runtime_error("the directory must be new");
    optstate::simulate_saves(directory, size);
    optstate::simulate_claims(directory, size);
    optstate::time_one_loader(directory, size);
    fs::remove_all(directory);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
