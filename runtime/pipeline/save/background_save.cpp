#include "pipeline/save/background_save.hpp"

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "optstate/detail/access.hpp"
#include "state/failure.hpp"
#include "state/interruption.hpp"
#include "state/per_process.hpp"
#include "storage/posix/cpus.hpp"

namespace optstate {
namespace detail {

// The mutex of SaveJobs guards what is not atomic.
struct SaveJob {
  std::atomic<bool> is_cancelled = false;
  std::atomic<bool> wait_was_interrupted = false;
  bool has_ended = false;
  bool has_handle = true;
  bool is_reported = false;
  std::exception_ptr failure;
  std::thread thread;
};

struct SaveJobs {
  // Returns with `mutex` held.
  std::unique_lock<std::mutex> wait_for(SaveJob& job) {
    std::unique_lock lock(mutex);
    while (!ended.wait_for(lock, std::chrono::milliseconds(50), [&] { return job.has_ended; })) {
      job.wait_was_interrupted = true;
      lock.unlock();
      poll_interruption(Activity::waiting);
      lock.lock();
    }
    if (job.thread.joinable()) job.thread.join();
    return lock;
  }

  // For a job that has ended, and that nobody can wait for any more.
  void retire(SaveJob& job) {
    const Problems problems = job.is_reported ? Problems() : as_earlier_failure(job.failure);
    job.is_reported = true;
    for (const Problem& problem : problems) {
      if (problem.code == Code::cancelled) continue;
      std::fprintf(stderr, "optstate: %s\n", problem.message.c_str());
      unreported.push_back(problem);
    }
  }

  std::mutex mutex;
  std::condition_variable ended;
  std::vector<std::shared_ptr<SaveJob>> all;
  Problems unreported;
};

namespace {

thread_local bool is_job_thread = false;

void run_job(SaveJob& job, Write write, std::unique_ptr<SaveTicket> ticket,
             const WorkOptions& given) {
  is_job_thread = true;
  leave_openmp_place();
  std::exception_ptr failure;
  try {
    ProgressWatch watch([&](std::uint64_t done, std::uint64_t total) {
      return (!given.progress || given.progress(done, total)) && !job.is_cancelled;
    });
    interruptibly(watch.check(), [&] {
      const Write owned = std::move(write);
      owned({given.max_threads, watch.progress()});
    });
  } catch (...) {
    failure = std::current_exception();
  }
  ticket.reset();
  job.failure = std::move(failure);  // Nobody reads it before `has_ended` is set.
}

// glibc lets a handler call exit(), which then goes on with the other handlers.
void finish_at_exit(int status, void* /*unused*/) {
  finish_background_saves();
  if (status == 0 && has_unreported_failures()) std::exit(EXIT_FAILURE);
}

}  // namespace

class BackgroundSave {
 public:
  BackgroundSave(Write write, std::unique_ptr<SaveTicket> ticket, WorkOptions work) {
    // A call of exit() destroys no handle that is on a stack.
    [[maybe_unused]] static const int registered = ::on_exit(finish_at_exit, nullptr);
    // Its statics are filled here: a child forked while the thread fills one would wait for ever.
    usable_cpus();
    auto& jobs = per_process<SaveJobs>();
    std::vector<std::shared_ptr<SaveJob>> over;  // Destroyed once the mutex is free.
    const std::scoped_lock lock(jobs.mutex);
    over = jobs.all;
    std::erase_if(jobs.all, [](const auto& job) { return job->has_ended && !job->has_handle; });
    jobs.all.reserve(jobs.all.size() + 1);
    job_->thread = std::thread([&jobs, &job = *job_, write = std::move(write),
                                ticket = std::move(ticket), work = std::move(work)]() mutable {
      run_job(job, std::move(write), std::move(ticket), std::exchange(work, {}));
      const std::scoped_lock ending(jobs.mutex);
      job.has_ended = true;
      if (!job.has_handle) jobs.retire(job);
      jobs.ended.notify_all();
    });
    jobs.all.push_back(job_);
  }
  BackgroundSave(const BackgroundSave&) = delete;
  BackgroundSave& operator=(const BackgroundSave&) = delete;

  // In a child, the parent's list still holds the job, so nothing of it is destroyed.
  ~BackgroundSave() {
    if (is_inherited()) return;
    auto& jobs = per_process<SaveJobs>();
    try {
      // Whoever interrupted a wait() does not want to wait here instead.
      if (!job_->wait_was_interrupted) jobs.wait_for(*job_);
    } catch (...) {
      put_off_interruption();
    }
    const std::scoped_lock lock(jobs.mutex);
    job_->has_handle = false;
    if (job_->thread.joinable()) job_->thread.detach();
    if (!job_->has_ended) return;
    jobs.retire(*job_);
    std::erase(jobs.all, job_);
  }

  void wait() {
    require_own();
    const auto lock = per_process<SaveJobs>().wait_for(*job_);
    job_->is_reported = true;
    if (job_->failure) std::rethrow_exception(job_->failure);
  }

  bool done() const {
    if (is_inherited()) return true;
    const std::scoped_lock lock(per_process<SaveJobs>().mutex);
    return job_->has_ended;
  }

  void cancel() {
    require_own();
    job_->is_cancelled = true;
  }

 private:
  bool is_inherited() const { return process_ != ::getpid(); }
  void require_own() const {
    if (is_inherited())
      fail(Code::usage,
           "this save was started before a fork, and belongs to the parent process; wait for it "
           "there");
  }

  pid_t process_ = ::getpid();
  std::shared_ptr<SaveJob> job_ = std::make_shared<SaveJob>();
};

SaveHandle write_in_background(Write write, std::unique_ptr<SaveTicket> ticket,
                               const SaveOptions& options,
                               std::shared_ptr<const SaveReport> report) {
  return Access::make<SaveHandle>(
      std::make_unique<BackgroundSave>(std::move(write), std::move(ticket),
                                       WorkOptions{options.max_threads, options.progress}),
      std::move(report));
}

SaveHandle finished_save(std::shared_ptr<const SaveReport> report) {
  return Access::make<SaveHandle>(nullptr, std::move(report));
}

void finish_background_saves() {
  if (is_job_thread) return;  // A progress callback that calls exit() cannot wait for itself.
  auto& jobs = per_process<SaveJobs>();
  std::unique_lock lock(jobs.mutex);
  const std::vector<std::shared_ptr<SaveJob>> all = jobs.all;
  lock.unlock();
  const auto finish_all = [&] {
    for (const auto& job : all) {
      const auto held = jobs.wait_for(*job);
      jobs.retire(*job);
    }
  };
  try {
    finish_all();
  } catch (const Interrupted&) {
    for (const auto& job : all) job->is_cancelled = true;
    const Uninterruptible briefly;
    finish_all();
    throw;
  }
}

Problems take_unreported_failures() {
  auto& jobs = per_process<SaveJobs>();
  const std::scoped_lock lock(jobs.mutex);
  return std::exchange(jobs.unreported, {});
}

bool has_unreported_failures() {
  auto& jobs = per_process<SaveJobs>();
  const std::scoped_lock lock(jobs.mutex);
  return !jobs.unreported.empty();
}

Problems as_earlier_failure(const std::exception_ptr& failure) {
  if (!failure) return {};
  const std::string start = "an earlier background save failed: ";
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    return {{.code = error.code(), .message = start + error.what()}};
  } catch (...) {
    return {{.code = Code::io, .message = start + "its progress callback threw"}};
  }
}

}  // namespace detail

SaveHandle::SaveHandle() noexcept = default;
SaveHandle::SaveHandle(std::unique_ptr<detail::BackgroundSave> save,
                       std::shared_ptr<const SaveReport> report) noexcept
    : report_(std::move(report)), save_(std::move(save)) {}
SaveHandle::SaveHandle(SaveHandle&& other) noexcept = default;
SaveHandle& SaveHandle::operator=(SaveHandle&& other) noexcept = default;
SaveHandle::~SaveHandle() = default;

SaveReport SaveHandle::wait() {
  if (save_) save_->wait();
  return report_ ? *report_ : SaveReport();
}

bool SaveHandle::done() const { return !save_ || save_->done(); }

void SaveHandle::cancel() {
  if (save_) save_->cancel();
}

}  // namespace optstate
