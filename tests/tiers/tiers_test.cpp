#include <condition_variable>
#include <csignal>
#include <deque>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "support/run.hpp"

namespace optstate::test {
namespace {

// Gloo's headers are not in every libtorch, so the ranks' threads pass tensors through this.
struct Post {
  struct Letter {
    int from;
    int to;
    int tag;
    at::Tensor bytes;
  };
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Letter> letters;
  int large_ones_to_spoil = 0;
};

class Delivery final : public c10d::Work {
 public:
  /// Without a tensor, it is done.
  Delivery(Post& post, Post::Letter wanted) : post_(post), wanted_(std::move(wanted)) {}

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    if (!wanted_.bytes.defined()) return true;
    std::unique_lock lock(post_.mutex);
    auto found = post_.letters.end();
    post_.changed.wait(lock, [&] {
      found = std::ranges::find_if(post_.letters, [&](const Post::Letter& each) {
        return each.to == wanted_.to && each.tag == wanted_.tag &&
               (wanted_.from < 0 || each.from == wanted_.from);
      });
      return is_aborted_ || found != post_.letters.end();
    });
    if (is_aborted_) return false;
    wanted_.from = found->from;
    wanted_.bytes.copy_(found->bytes);
    post_.letters.erase(found);
    return true;
  }
  int sourceRank() const override { return wanted_.from; }
  void abort() override {
    const std::scoped_lock lock(post_.mutex);
    is_aborted_ = true;
    post_.changed.notify_all();
  }

 private:
  Post& post_;
  Post::Letter wanted_;
  bool is_aborted_ = false;
};

class PostBackend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  PostBackend(Post& post, const Ranks& ranks) : Backend(ranks.rank(), ranks.size()), post_(post) {}

  c10::intrusive_ptr<c10d::Work> send(Tensors& tensors, int to, int tag) override {
    const std::scoped_lock lock(post_.mutex);
    const at::Tensor bytes = tensors.at(0).clone();
    if (bytes.numel() > 4096 && post_.large_ones_to_spoil-- > 0) bytes[4096] += 1;
    post_.letters.push_back({getRank(), to, tag, bytes});
    post_.changed.notify_all();
    return c10::make_intrusive<Delivery>(post_, Post::Letter{});
  }
  c10::intrusive_ptr<c10d::Work> recv(Tensors& tensors, int from, int tag) override {
    return c10::make_intrusive<Delivery>(post_, Post::Letter{from, getRank(), tag, tensors.at(0)});
  }
  c10::intrusive_ptr<c10d::Work> recvAnysource(Tensors& tensors, int tag) override {
    return recv(tensors, -1, tag);
  }

 private:
  Post& post_;
};

TEST_CASE("a replica that changes on its way is fetched again or fails the save") {
  const TempDir dir;
  Post post;
  const auto with_tiers = [&](const std::function<void(CheckpointDirectory&, Run&)>& body) {
    return [&, body](Ranks& ranks) {
      Run run(&ranks);
      PostBackend backend(post, ranks);
      CheckpointDirectory directory(dir / "run", {.ranks = &ranks,
                                                  .local = dir / std::to_string(ranks.rank()),
                                                  .durable_every = 0,
                                                  .backend = &backend});
      body(directory, run);
    };
  };
  post.large_ones_to_spoil = 1;
  const std::string died = error_on_all_ranks(2, with_tiers([](auto& directory, Run& run) {
                                                directory.save(1, run.at(1).checkpoint);
                                                throw Error("the trainer died", {{}});
                                              }));
  CHECK(died.starts_with("the trainer died"));
  post.large_ones_to_spoil = 100;
  const Names refused = on_ranks(2, with_tiers([](auto& directory, Run& run) {
                                   directory.resume(run.checkpoint, {.dry_run = true});
                                   directory.save(2, run.at(2).checkpoint);
                                 }));
  for (const std::string& text : refused)
    CHECK(text.find("no sound copy of rank-") != std::string::npos);

  post.large_ones_to_spoil = 0;
  CHECK(CheckpointDirectory(dir / "run", {.read_only = true}).steps().empty());
  std::filesystem::remove_all(dir / "0");
  on_all_ranks(2, with_tiers([](auto& directory, Run& run) {
                 if (directory.resume(run.checkpoint).step != 1 || run.step != 1 || !run.is_exact())
                   throw Error("it resumed another state", {{}});
               }));
  CHECK(CheckpointDirectory(dir / "run").steps() == std::vector<std::int64_t>{1});
}

TEST_CASE("ranks need a backend only if they have several local folders") {
  const TempDir dir;
  on_all_ranks(2, [&](Ranks& ranks) {
    Run run(&ranks);
    CheckpointDirectory directory(dir / "run", {.ranks = &ranks, .local = dir / "node"});
    directory.save_async(3, run.at(3).checkpoint);
  });
  CHECK(CheckpointDirectory(dir / "run").steps() == std::vector<std::int64_t>{3});
  const std::string refused = error_on_all_ranks(2, [&](Ranks& ranks) {
    const CheckpointDirectory directory(
        dir / "run", {.ranks = &ranks, .local = dir / std::to_string(ranks.rank())});
  });
  CHECK(refused.find("needs a backend") != std::string::npos);
}

TEST_CASE("a signal makes a save due, and that step durable") {
  const TempDir dir;
  Run run;
  CheckpointDirectory directory(
      dir / "run",
      {.local = dir / "node", .durable_every = 4, .every_steps = 2, .on_signals = {SIGUSR1}});
  for (std::int64_t step = 1; step < 100 && !directory.preempted(); ++step) {
    if (step == 7) std::raise(SIGUSR1);
    if (directory.due(step)) directory.save(step, run.at(step).checkpoint);
  }
  directory.wait();
  CHECK(directory.steps() == std::vector<std::int64_t>{4, 7});
  directory.close();
  CHECK(CheckpointDirectory(dir / "run").resume(run.at(1).checkpoint).step == 7);
  CHECK(run.is_exact());
}

}  // namespace
}  // namespace optstate::test
