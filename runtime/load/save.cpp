#include "load/save.hpp"

#include <ATen/core/grad_mode.h>

#include <atomic>
#include <cstdio>
#include <thread>

#include "format/native.hpp"
#include "interop/formats.hpp"
#include "io/atomic_file.hpp"
#include "load/save_order.hpp"
#include "state/walk.hpp"

namespace optstate {
namespace detail {
namespace {

Document capture_all(const std::vector<Member>& members, const SaveOptions& options) {
  Document document;
  Problems problems;
  for (const Member& member : members) {
    try {
      document.insert(member.name, member.participant->capture(options));
    } catch (const Error& error) {
      for (const Problem& problem : error.problems()) {
        problems.push_back(problem);
        if (members.size() > 1) problems.back().entry = member.name;
      }
    }
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  return document;
}

// The result reads no live tensor.
Filler snapshot_for(Format format, Document document, int max_threads) {
  if (format == Format::native) {
    const auto image = std::make_shared<NativeImage>(document);
    const std::shared_ptr<Mapping> memory = snapshot_memory(image->payload_size());
    image->detach_into(memory->data(), {.max_threads = max_threads});
    return [image, memory](File& file, const Pace& pace) { image->write(file, pace); };
  }
  const at::NoGradGuard no_grad;
  Transfer transfer(LoadMode::direct, /*verify=*/false, {.max_threads = max_threads}, 0);
  const TensorReplacer copy = [&](const Value& tensor) { return transfer.place(tensor, {}); };
  for (auto& [name, entry] : document)
    std::visit([&](auto& held) { replace_tensors(held, copy); }, entry);
  transfer.read();
  return filler_for(format, std::move(document));
}

}  // namespace

class BackgroundSave {
 public:
  BackgroundSave(const std::filesystem::path& path, Filler fill, const SaveOptions& options) {
    const Pace pace{options.max_threads,
                    [this, progress = options.progress](std::uint64_t done, std::uint64_t total) {
                      return (!progress || progress(done, total)) && !cancelled_;
                    }};
    // Absolute now, since the working directory may change before the save's turn comes.
    thread_ = std::jthread([this, pace, action = "cannot save " + path.string(),
                            target = std::filesystem::absolute(path), fill = std::move(fill),
                            turn = std::make_unique<Turn>(path)]() mutable {
      try {
        turn->wait();
        doing(action, [&] { replace_file(target, [&](File& file) { fill(file, pace); }); });
      } catch (...) {
        failure_ = std::current_exception();
      }
      fill = nullptr;
      turn.reset();
      done_ = true;
    });
  }
  BackgroundSave(const BackgroundSave&) = delete;
  BackgroundSave& operator=(const BackgroundSave&) = delete;

  ~BackgroundSave() {
    if (heard_) return;
    try {
      wait();
    } catch (const Error& error) {
      if (error.code() != Code::cancelled) report(error.what());
    } catch (...) {
      report("its progress callback threw");
    }
  }

  void wait() {
    if (thread_.joinable()) thread_.join();
    heard_ = true;
    if (failure_) std::rethrow_exception(failure_);
  }
  bool done() const { return done_; }
  void cancel() { cancelled_ = true; }

 private:
  static void report(const char* what) {
    std::fprintf(stderr, "optstate: a background save failed: %s\n", what);
    remember_unheard_failure(what);
  }

  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> done_ = false;
  bool heard_ = false;
  std::exception_ptr failure_;
  std::jthread thread_;
};

void save_file(const std::filesystem::path& path, const std::vector<Member>& members,
               const SaveOptions& options) {
  doing("cannot save " + path.string(), [&] {
    throw_unheard_failure();
    const Filler fill =
        filler_for(format_for(path).value_or(Format::native), capture_all(members, options));
    const Turn turn(path);
    turn.wait();
    replace_file(path, [&](File& file) { fill(file, {options.max_threads, options.progress}); });
  });
}

SaveHandle save_file_async(const std::filesystem::path& path, const std::vector<Member>& members,
                           const SaveOptions& options) {
  Filler fill;
  doing("cannot save " + path.string(), [&] {
    throw_unheard_failure();
    if (!path.has_filename()) fail(Code::io, "the path names no file");
    fill = snapshot_for(format_for(path).value_or(Format::native), capture_all(members, options),
                        options.max_threads);
  });
  return SaveHandle(std::make_unique<BackgroundSave>(path, std::move(fill), options));
}

}  // namespace detail

SaveHandle::SaveHandle() noexcept = default;
SaveHandle::SaveHandle(std::unique_ptr<detail::BackgroundSave> save) noexcept
    : save_(std::move(save)) {}
SaveHandle::SaveHandle(SaveHandle&& other) noexcept = default;
SaveHandle& SaveHandle::operator=(SaveHandle&& other) noexcept = default;
SaveHandle::~SaveHandle() = default;

void SaveHandle::wait() {
  if (save_) save_->wait();
}

bool SaveHandle::done() const { return !save_ || save_->done(); }

void SaveHandle::cancel() {
  if (save_) save_->cancel();
}

}  // namespace optstate
