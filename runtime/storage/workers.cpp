#include "storage/workers.hpp"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "state/failure.hpp"
#include "state/interruption.hpp"
#include "storage/posix/cpus.hpp"
#include "storage/reading_pass.hpp"

namespace optstate::detail {
namespace {

// Published loaders stop gaining between 8 and 16 threads.
constexpr std::size_t kMostWorkers = 16;
constexpr std::size_t kRequestsAtOnce = 8;
constexpr std::size_t kMostRequests = 256;

std::size_t worker_count(std::size_t task_count, Bound bound, int cap) {
  if (task_count < 2) return task_count;
  if (bound == Bound::by_network)
    return std::min(
        {cap > 0 ? static_cast<std::size_t>(cap) : kRequestsAtOnce, kMostRequests, task_count});
  std::size_t count = usable_cpus();
  if (bound == Bound::by_storage) count *= 2;
  if (cap > 0) count = std::min(count, static_cast<std::size_t>(cap));
  return std::min({count, kMostWorkers, task_count});
}

class SharedQueue final : public TaskQueue {
 public:
  SharedQueue(std::size_t count, const Progress& progress, std::uint64_t done, std::uint64_t total)
      : count_(count), progress_(progress), done_(done), total_(total) {}

  std::optional<std::size_t> next(std::uint64_t bytes) override {
    done_ += bytes;
    if (stopped_) return std::nullopt;
    if (std::this_thread::get_id() == caller_) report();
    const std::size_t task = next_++;
    return task < count_ ? std::optional(task) : std::nullopt;
  }

  void report() const {
    if (progress_ && !progress_(done_, total_)) fail(Code::cancelled, "it was cancelled");
    poll_interruption(Activity::working);
  }

  void run(const std::function<void()>& body) noexcept {
    struct Stopped {};
    try {
      interruptibly(
          [&](Activity) {
            if (stopped_) throw Stopped();
          },
          body);
    } catch (const Interrupted&) {
      stop(/*comes_first=*/true);
    } catch (...) {
      stop(/*comes_first=*/false);
    }
  }

  void helper_ended() {
    const std::scoped_lock lock(mutex_);
    ++ended_;
    changed_.notify_all();
  }

  // A helper's request may hang, and the caller must still be able to cancel.
  void wait_for_helpers(std::size_t count) {
    std::unique_lock lock(mutex_);
    while (
        !changed_.wait_for(lock, std::chrono::milliseconds(50), [&] { return ended_ == count; })) {
      lock.unlock();
      report();
      lock.lock();
    }
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void stop(bool comes_first) {
    const std::scoped_lock lock(mutex_);
    if (!failure_ || comes_first) failure_ = std::current_exception();
    stopped_ = true;
  }

  std::size_t count_;
  const Progress& progress_;
  std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<std::size_t> next_ = 0;
  std::atomic<std::uint64_t> done_;
  std::uint64_t total_;
  std::atomic<bool> stopped_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t ended_ = 0;
  std::exception_ptr failure_;
};

}  // namespace

void run_workers(std::size_t task_count, Bound bound, const WorkOptions& work,
                 std::uint64_t done_before, std::uint64_t total,
                 const std::function<void(TaskQueue&)>& worker) {
  SharedQueue queue(task_count, work.progress, done_before, total);
  ReadingPass::run([&](ReadingPass& pass) {
    const std::size_t count = worker_count(task_count, bound, work.max_threads);
    std::vector<std::jthread> helpers;
    helpers.reserve(count);
    try {
      while (helpers.size() + 1 < count) {
        helpers.emplace_back([&] {
          leave_openmp_place();
          pass.join([&] { queue.run([&] { worker(queue); }); });
          queue.helper_ended();
        });
      }
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // Fewer threads do the same work.
    }
    queue.run([&] {
      if (task_count > 0) worker(queue);
      if (bound == Bound::by_network) queue.wait_for_helpers(helpers.size());
    });
    helpers.clear();
    queue.rethrow();
  });
  queue.report();
}

}  // namespace optstate::detail
