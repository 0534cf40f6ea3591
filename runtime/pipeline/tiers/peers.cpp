#include "pipeline/tiers/peers.hpp"

#include <ATen/ops/from_blob.h>

#include <array>
#include <atomic>
#include <cstring>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "optstate/detail/access.hpp"
#include "sharding/connection.hpp"
#include "state/failure.hpp"
#include "storage/posix/cpus.hpp"

namespace optstate::detail {
namespace {

// Replies take the tags below it, and requests one above.
constexpr std::uint32_t kReplyTags = 1U << 30U;
constexpr std::uint64_t kAsksForSize = UINT64_MAX;
constexpr std::chrono::hours kForEver(24 * 365 * 100);

std::vector<at::Tensor> as_message(std::span<std::byte> bytes) {
  return {at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
}

std::span<std::byte> bytes_of_one(auto& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

}  // namespace

struct Peers::Request {
  std::uint64_t offset = kAsksForSize;
  std::uint64_t size = 0;
  int reply_tag = 0;
  std::array<char, 236> name{};
};

struct Peers::Listening {
  c10::intrusive_ptr<c10d::Work> work;
};

class Peers::Remote final : public Source {
 public:
  Remote(Peers& peers, int rank, const std::string& name) : peers_(peers), rank_(rank) {
    name.copy(request_.name.data(), request_.name.size() - 1);
    peers_.ask(rank_, request_, bytes_of_one(size_));
  }

  std::uint64_t size() const override { return size_; }
  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    Request request = request_;
    request.offset = offset;
    peers_.ask(rank_, request, out);
  }

 private:
  Peers& peers_;
  int rank_;
  Request request_;
  std::uint64_t size_ = 0;
};

Peers::Peers(std::shared_ptr<c10d::Backend> backend, const Ranks& ranks, const std::string& word,
             Location folder)
    : backend_(std::move(backend)),
      timeout_(Access::connection(ranks)->timeout),
      request_tag_(static_cast<int>(kReplyTags + (std::stoull(word, nullptr, 16) % kReplyTags))),
      folder_(std::move(folder)),
      listening_(std::make_unique<Listening>()) {
  if (!backend_)
    fail(Code::usage, "the ranks have several local folders, so it needs a backend, such as Gloo");
  if (backend_->getRank() != ranks.rank() || backend_->getSize() != ranks.size())
    fail(Code::usage, "this is rank ", ranks.rank(), " of ", ranks.size(), ", but rank ",
         backend_->getRank(), " of ", backend_->getSize(), " in the backend");
  thread_ = std::thread([this] { serve(); });
}

Peers::~Peers() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
    if (listening_->work) listening_->work->abort();
  }
  thread_.join();
}

std::shared_ptr<Input> Peers::open(int rank, const std::string& name) {
  auto source = std::make_shared<Remote>(*this, rank, name);
  return source->size() == 0 ? nullptr : remote_input(std::move(source));
}

void Peers::ask(int rank, Request request, std::span<std::byte> reply) {
  static std::atomic<std::uint32_t> asked = 0;
  request.size = reply.size();
  request.reply_tag = static_cast<int>(asked++ % kReplyTags);
  std::vector<at::Tensor> in = as_message(reply);
  std::vector<at::Tensor> out = as_message(bytes_of_one(request));
  try {
    std::unique_lock lock(mutex_);
    const auto received = backend_->recv(in, rank, request.reply_tag);
    const auto sent = backend_->send(out, rank, request_tag_);
    lock.unlock();
    sent->wait(timeout_);
    received->wait(timeout_);
  } catch (const std::exception& error) {
    const std::string cause = error.what();
    fail(Code::timeout, "rank ", rank,
         " did not send its file: ", cause.substr(0, cause.find('\n')));
  }
}

void Peers::serve() {
  leave_openmp_place();
  Request request;
  std::vector<at::Tensor> in = as_message(bytes_of_one(request));
  std::vector<std::byte> reply;
  while (true) {
    try {
      std::unique_lock lock(mutex_);
      if (is_stopping_) return;
      const auto work = listening_->work = backend_->recvAnysource(in, request_tag_);
      lock.unlock();
      if (work->wait(kForEver)) answer(work->sourceRank(), request, reply);
    } catch (const std::exception&) {
      // The rank that asked has died, or reports the failure.
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
  }
}

void Peers::answer(int rank, const Request& request, std::vector<std::byte>& reply) {
  if (reply.size() < request.size) reply.resize(request.size);
  const std::span<std::byte> bytes = std::span(reply).first(request.size);
  try {
    const std::string name(request.name.data(),
                           ::strnlen(request.name.data(), request.name.size()));
    const std::shared_ptr<Input> file = folder_.open_part(name);
    std::uint64_t size = file->size();
    if (request.offset != kAsksForSize) file->read(request.offset, bytes);
    if (request.offset == kAsksForSize)
      std::copy_n(bytes_of_one(size).data(), std::min(sizeof size, bytes.size()), bytes.data());
  } catch (const Error&) {
    std::ranges::fill(bytes, std::byte());
  }
  std::vector<at::Tensor> out = as_message(bytes);
  std::unique_lock lock(mutex_);
  if (is_stopping_) return;
  const auto sent = listening_->work = backend_->send(out, rank, request.reply_tag);
  lock.unlock();
  sent->wait(timeout_);
}

}  // namespace optstate::detail
