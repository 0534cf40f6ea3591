// One measurement of optstate or libtorch, in a process of its own. run.py drives it.
//
//   bench_contender OPERATION WORKLOAD FILE [DEVICE]
#include <fcntl.h>
#include <unistd.h>

#include <iostream>
#include <optstate/optstate.hpp>

#include "workloads.hpp"

namespace {

void fill_gradients(const bench::Named& params) {
  for (const auto& entry : params)
    entry.second.mutable_grad() = torch::full_like(entry.second.detach().fill_(1), 0.5);
}

// Zeros would let a virtual disk skip the work.
void fill_state(optstate::Keyed& optimizer) {
  optimizer.init_state();
  const at::Tensor noise = torch::rand({1 << 20});
  for (const auto& [name, param] : optimizer.state_dict().params) {
    for (const char* field : {"exp_avg", "exp_avg_sq"}) {
      for (const at::Tensor& part :
           param.state.at(field).as<at::Tensor>().view(-1).split(noise.numel())) {
        part.copy_(noise.slice(0, 0, part.numel()));
      }
    }
  }
}

void run_save(const std::string& operation, torch::optim::AdamW& adamw, optstate::Keyed& optimizer,
              const std::string& file) {
  fill_state(optimizer);
  if (operation == "save") {
    bench::measure([&] { optstate::save(file, optimizer); });
  } else if (operation == "save-checkpoint" || operation == "save-again") {
    const auto checkpoint = optstate::Checkpoint().add("optimizer", optimizer);
    if (operation == "save-again") {
      checkpoint.save(file + ".first");
      std::filesystem::remove(file + ".first");
      sync();
    }
    bench::measure([&] { checkpoint.save(file); });
  } else if (operation == "save-async" || operation == "save-overlap") {
    optstate::save_async(file, optimizer).wait();
    optstate::SaveHandle handle;
    bench::measure([&] {
      handle = optstate::save_async(file, optimizer, {.overlap = operation == "save-overlap"});
    });
    handle.cancel();
  } else if (operation == "save-libtorch") {
    bench::measure([&] {
      torch::save(adamw, file);
      const int fd = open(file.c_str(), O_RDONLY);
      if (fd < 0 || fsync(fd) != 0 || close(fd) != 0) throw std::runtime_error("fsync failed");
    });
  } else {
    const optstate::StateDict state = optimizer.state_dict();
    optstate::Flat flat;
    bench::measure([&] {
      flat = flatten(rename(state, {optstate::Rename::prefix("layers", "blocks")}),
                     optimizer.schema());
      optimizer.load_state_dict(state, {.dry_run = true});
    });
  }
}

// What no loader can beat: the same bytes, tensors and states, with no names, checks or checksums.
void load_plainly(const std::string& file, const std::vector<at::Tensor>& params,
                  torch::optim::AdamW& adamw) {
  const std::size_t size = std::filesystem::file_size(file);
  auto* const memory = static_cast<char*>(
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  madvise(memory, size, MADV_HUGEPAGE);
  const int fd = open(file.c_str(), O_RDONLY);
  {
    constexpr std::size_t kPiece = std::size_t{4} << 20U;
    std::atomic<std::size_t> next = 0;
    std::vector<std::jthread> readers;
    while (readers.size() < std::thread::hardware_concurrency()) {
      readers.emplace_back([&] {
        for (std::size_t at = next.fetch_add(kPiece); at < size; at = next.fetch_add(kPiece)) {
          if (pread(fd, memory + at, std::min(kPiece, size - at), static_cast<off_t>(at)) <= 0)
            std::abort();
        }
      });
    }
  }
  char* next = memory;
  const auto like = [&](const at::Tensor& param) {
    return at::from_blob(std::exchange(next, next + param.nbytes()), param.sizes(),
                         param.options());
  };
  adamw.state().reserve(params.size());
  for (const at::Tensor& param : params) {
    auto state = std::make_unique<torch::optim::AdamWParamState>();
    state->exp_avg(like(param)).exp_avg_sq(like(param));
    adamw.state()[param.unsafeGetTensorImpl()] = std::move(state);
  }
}

// What no load onto a device can beat.
void copy_from_pinned(const std::string& file, at::Device device) {
  const auto size = static_cast<std::int64_t>(std::filesystem::file_size(file));
  const at::Tensor pinned = torch::empty({size}, torch::dtype(at::kByte).pinned_memory(true));
  const at::Tensor there = pinned.to(device);
  bench::measure([&] {
    there.copy_(pinned, /*non_blocking=*/true);
    bench::settle();
  });
}

void run(const std::string& operation, const std::string& workload, const std::string& file,
         at::Device device) {
  if (operation == "copy-pinned") return copy_from_pinned(file, device);
  const bench::Named params = bench::make_params(workload, device);
  std::vector<at::Tensor> tensors;
  for (const auto& entry : params) tensors.push_back(entry.second);
  torch::optim::AdamW adamw(tensors);
  if (operation == "keyed") {
    std::optional<optstate::Keyed> handle;
    bench::measure([&] { handle.emplace(optstate::keyed(adamw, params)); });
    return;
  }
  optstate::Keyed optimizer = optstate::keyed(adamw, params);
  if (!operation.starts_with("load")) {
    run_save(operation, adamw, optimizer, file);
    return;
  }
  const auto has = [&](const char* word) { return operation.find(word) != std::string::npos; };
  optstate::LoadOptions options{.verify_payload = !has("unchecked"), .by_position = true};
  if (has("map")) options.mode = optstate::LoadMode::map;
  if (has("in-place")) optimizer.init_state();
  if (has("step")) fill_gradients(params);
  bench::measure(
      [&] {
        if (has("floor")) {
          load_plainly(file, tensors, adamw);
        } else if (has("libtorch")) {
          torch::load(adamw, file);
        } else {
          optstate::load(file, optimizer, options);
        }
        if (has("step")) adamw.step();
        bench::settle();
      },
      has("idle"));
  if (adamw.state().size() != params.size()) throw std::runtime_error("no state was loaded");
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> arguments(argv, argv + argc);
    run(arguments.at(1), arguments.at(2), arguments.at(3),
        at::Device(argc > 4 ? arguments[4] : "cpu"));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
