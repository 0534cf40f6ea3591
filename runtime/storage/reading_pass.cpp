#include "storage/reading_pass.hpp"

#include <c10/util/ScopeExit.h>

#include "storage/foreign_call.hpp"

namespace optstate::detail {
namespace {

ReadingPass*& current_pass() {
  thread_local ReadingPass* pass = nullptr;
  return pass;
}

}  // namespace

void ReadingPass::run(const std::function<void(ReadingPass&)>& body) {
  ReadingPass pass;
  try {
    pass.join([&] { body(pass); });
  } catch (const Error& error) {
    if (error.code() != Code::cancelled) pass.check();
    throw;
  }
  pass.check();
}

void ReadingPass::read(const std::shared_ptr<Source>& source, std::uint64_t offset,
                       std::span<std::byte> out) {
  const auto read_in = [&](ReadingPass& pass) {
    std::unique_lock lock(pass.mutex_);
    pass.sources_.insert(source);
    lock.unlock();
    asking_storage([&] { source->read(offset, out); });
  };
  current_pass() != nullptr ? read_in(*current_pass()) : run(read_in);
}

void ReadingPass::join(const std::function<void()>& body) {
  const auto leave = c10::make_scope_exit(
      [outer = std::exchange(current_pass(), this)] { current_pass() = outer; });
  body();
}

void ReadingPass::check() const {
  for (const auto& source : sources_) asking_storage([&] { source->require_unchanged(); });
}

}  // namespace optstate::detail
