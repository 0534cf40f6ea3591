#include "pipeline/rotation/side_thread.hpp"

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "optstate/detail/access.hpp"
#include "state/failure.hpp"
#include "state/interruption.hpp"
#include "storage/posix/cpus.hpp"

namespace optstate::detail {
namespace {

constexpr const char* kLeftKey = "closed";

}  // namespace

SideThread::SideThread(const Ranks* ranks) {
  if (ranks == nullptr || ranks->size() == 1) return;
  Connection& main = *Access::connection(*ranks);
  ranks_.emplace(main.store_under("side/" + std::to_string(main.calls++)), main.rank, main.size,
                 main.timeout);
}

SideThread::~SideThread() {
  {
    const std::scoped_lock lock(mutex);
    is_stopping_ = true;
  }
  changed.notify_all();
  if (thread_.joinable()) thread_.join();
  Problems ignored;  // Without the store, nobody waits for this rank.
  if (ranks_ && !has_lost_store_)
    collect_problems("", ignored, [&] { connection()->put(kLeftKey, ""); });
}

void SideThread::start(std::function<void()> body) {
  usable_cpus();  // A child that is forked while the thread fills its statics would wait for ever.
  thread_ = std::thread([body = std::move(body)] {
    leave_openmp_place();
    body();
  });
}

Connection* SideThread::connection() const {
  return ranks_ ? Access::connection(*ranks_).get() : nullptr;
}

bool SideThread::hears(const std::string& key) {
  Problems problems;
  bool is_set = false;
  if (ranks_ && !has_lost_store_)
    collect_problems("", problems, [&] { is_set = connection()->has(key); });
  if (!problems.empty()) has_lost_store_ = true;
  return is_set;
}

std::optional<Error> SideThread::call(const char* verb,
                                      const std::function<void(Collective&)>& body) {
  const StopCheck check = [&](Activity activity) {
    if (is_stopping_ || (activity == Activity::waiting && hears(kLeftKey)))
      fail(Code::cancelled, "the directory was closed; open it again");
  };
  try {
    naming_action("", [&] {
      interruptibly(check, [&] {
        Collective collective(ranks_ ? &*ranks_ : nullptr, {verb});
        collective.guard([&] { body(collective); });
      });
    });
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return Error("", {{.code = Code::io, .message = error.what()}});
  } catch (...) {
    return Error("", {{.code = Code::io, .message = "its storage was interrupted"}});
  }
  return std::nullopt;
}

void SideThread::wait_until(std::unique_lock<std::mutex>& lock,
                            const std::function<bool()>& is_done) {
  if (is_done()) return;
  changed.notify_all();
  wait_interruptibly(changed, lock, is_done);
}

}  // namespace optstate::detail
