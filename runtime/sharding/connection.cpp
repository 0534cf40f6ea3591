#include "sharding/connection.hpp"

#include <algorithm>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "state/failure.hpp"
#include "state/interruption.hpp"
#include "storage/posix/file.hpp"

namespace optstate::detail {
namespace {

constexpr std::size_t kKeysAtOnce = 64;

template <class Call>
auto in_store(Call call) {
  try {
    return call();
  } catch (const c10::Error& error) {
    const std::string cause = error.what_without_backtrace();
    fail(Code::timeout, "the store does not answer, so its host (rank 0 or torchrun) may be dead: ",
         cause.substr(0, cause.find('\n')));
  }
}

// Null for a user's store that cannot be cloned, and for any store of PyTorch 2.7.
c10::intrusive_ptr<c10d::Store> own_client_of(auto& store) {
  try {
    if constexpr (requires { store.clone(); }) return store.clone();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
  return {};
}

}  // namespace

struct Connection::Client {
  c10::intrusive_ptr<c10d::Store> given;  // It may be the server.
  c10::intrusive_ptr<c10d::Store> store;
};

Connection::Connection(const c10::intrusive_ptr<c10d::Store>& store, int own_rank, int rank_count,
                       std::chrono::milliseconds patience)
    : rank(own_rank), size(rank_count), timeout(patience), client_(new Client{store, store}) {}

Connection::~Connection() = default;

bool Connection::has(const std::string& key) const {
  return in_store([&] { return client_->store->check({prefix_ + key}); });
}

std::span<const std::string> Connection::without_leading_present(
    std::span<const std::string> keys) const {
  while (!keys.empty()) {
    std::vector<std::string> some;
    for (const std::string& key : keys.first(std::min(keys.size(), kKeysAtOnce)))
      some.push_back(prefix_ + key);
    if (!in_store([&] { return client_->store->check(some); })) break;
    keys = keys.subspan(some.size());
  }
  return keys;
}

// The key itself comes last, and starts with the number of further parts.
void Connection::put(const std::string& key, const std::string& bytes) const {
  const std::size_t more = bytes.size() / kLargestStoreValue;
  for (std::size_t part = more + 1; part-- > 0;) {
    const std::string slice = bytes.substr(part * kLargestStoreValue, kLargestStoreValue);
    in_store([&] {
      part == 0 ? client_->store->set(prefix_ + key, c10::str(more, ":", slice))
                : client_->store->set(c10::str(prefix_, key, "+", part), ":" + slice);
    });
  }
}

std::vector<std::string> Connection::get(const std::vector<std::string>& keys) const {
  std::vector<std::string> values;
  while (values.size() < keys.size()) {
    std::vector<std::string> some;
    for (std::size_t i = values.size(); i < keys.size() && some.size() < kKeysAtOnce; ++i)
      some.push_back(prefix_ + keys[i]);
    for (const auto& first : in_store([&] { return client_->store->multiGet(some); })) {
      const std::string& key = keys.at(values.size());
      std::string& bytes = values.emplace_back(first.begin(), first.end());
      const std::size_t more = std::stoull(bytes);
      bytes.erase(0, bytes.find(':') + 1);
      for (std::size_t part = 1; part <= more; ++part) {
        const std::string name = c10::str(prefix_, key, "+", part);
        bytes.append(in_store([&] { return client_->store->get_to_str(name); }), 1);
      }
    }
  }
  return values;
}

std::string Connection::take(const std::string& key) const {
  std::string bytes = std::move(get({key}).front());
  erase(key, bytes.size());
  return bytes;
}

std::string Connection::propose(const std::string& key, const std::string& bytes) const {
  return in_store([&] { return client_->store->compareSet(prefix_ + key, std::string(), bytes); });
}

std::int64_t Connection::add(const std::string& key, std::int64_t amount) const {
  return in_store([&] { return client_->store->add(prefix_ + key, amount); });
}

void Connection::erase(const std::string& key, std::size_t value_size) const {
  in_store([&] {
    client_->store->deleteKey(prefix_ + key);
    for (std::size_t part = 1; part <= value_size / kLargestStoreValue; ++part)
      client_->store->deleteKey(c10::str(prefix_, key, "+", part));
  });
}

c10::intrusive_ptr<c10d::Store> Connection::store_under(const std::string& name) const {
  return c10::make_intrusive<c10d::PrefixStore>(prefix_ + name, client_->given);
}

// Each rank offers a random word, and takes the prefix only from an answer to that word.
void Connection::join() {
  if (auto own = own_client_of(*client_->given)) client_->store = std::move(own);
  const std::string word = random_suffix();
  if (rank != 0) {
    in_store([&] { client_->store->set(c10::str(prefix_, "hello/", rank), word); });
    if (!poll([&] { return has("welcome/" + word); })) raise(silence_of({0}, timeout));
    prefix_ += take("welcome/" + word) + "/";
    put(c10::str("joined/", rank), "");
    return;
  }
  std::vector<int> absent;
  for (int other = 1; other < size; ++other) absent.push_back(other);
  std::vector<std::string> answered(static_cast<std::size_t>(size));
  const auto has_joined = [&](int other) {
    if (const std::string joined = c10::str(word, "/joined/", other); has(joined)) {
      erase(joined);
      return true;
    }
    const std::string hello = c10::str("hello/", other);
    if (!has(hello)) return false;
    std::string offer = in_store([&] { return client_->store->get_to_str(prefix_ + hello); });
    if (offer == answered[other]) return false;
    if (!answered[other].empty()) erase("welcome/" + answered[other]);  // It was an earlier run's.
    put("welcome/" + offer, word);
    answered[other] = std::move(offer);
    return false;
  };
  const auto all_joined = [&] {
    std::erase_if(absent, has_joined);
    return absent.empty();
  };
  if (!poll(all_joined)) raise(silence_of(absent, timeout));
  prefix_ += word + "/";
}

bool Connection::poll(const std::function<bool()>& is_done,
                      std::chrono::milliseconds patience) const {
  using Clock = std::chrono::steady_clock;
  using namespace std::chrono_literals;
  for (const Clock::time_point start = Clock::now(); !is_done();) {
    const Clock::duration waited = Clock::now() - start;
    if (std::chrono::duration_cast<std::chrono::milliseconds>(waited) >=
        std::min(patience, timeout))
      return false;
    poll_interruption(Activity::waiting);
    // All ranks ask one server, so each asks less often where there are many.
    const Clock::duration pause = std::max<Clock::duration>(waited / 128, 100us + (size * 20us));
    std::this_thread::sleep_for(std::min<Clock::duration>(pause, 200ms));
  }
  return true;
}

std::string ranks_text(const std::vector<int>& ranks) {
  constexpr std::size_t kMostListed = 16;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t i = 0; i < std::min(ranks.size(), kMostListed); ++i)
    text += c10::str(i == 0 ? "" : (i + 1 == ranks.size() ? " and " : ", "), ranks[i]);
  return ranks.size() > kMostListed ? c10::str(text, " and ", ranks.size() - kMostListed, " more")
                                    : text;
}

Problem silence_of(const std::vector<int>& ranks, std::chrono::milliseconds timeout) {
  return {.code = Code::timeout,
          .message = c10::str(ranks_text(ranks), " did not answer within ",
                              std::chrono::duration<double>(timeout).count(), " s")};
}

}  // namespace optstate::detail
