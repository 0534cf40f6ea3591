#include "sharding/meeting.hpp"

#include <numeric>

#include "optstate/detail/access.hpp"
#include "sharding/encoding.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

// A rank's next note replaces it, so the store does not fill up with those that nobody came for.
std::string note_key(int rank) { return c10::str("note/", rank); }

}  // namespace

Meeting::Meeting(const Ranks* ranks, const std::string& name, int leader,
                 std::optional<std::chrono::milliseconds> patience)
    : leader_(leader), patience_(patience) {
  if (ranks == nullptr || ranks->size() == 1) return;
  connection_ = Access::connection(*ranks);
  const std::scoped_lock lock(connection_->meetings_mutex);
  is_first_ = connection_->meetings.empty();
  id_ = c10::str(name, "/", ++connection_->meetings[name]);
}

std::string Meeting::key(const char* kind) const {
  return c10::str("meeting/", id_, "/", leader_, "/", kind);
}

Meeting::Notes Meeting::gather(const std::string& note) {
  if (!connection_) return {note};
  connection_->put(note_key(rank()), encode_message(Note{id_, leader_, note}));
  if (!is_leader()) return {};
  Notes notes(connection_->size);
  const auto is_settled = [&](int other) {
    // One that has never come is waited for only once.
    if (!connection_->has(note_key(other))) return patience_ && !is_first_;
    auto latest = decode_message<Note>(connection_->get({note_key(other)}).front());
    if (latest.meeting != id_) return false;
    if (latest.leader != leader_) return true;
    notes[other] = std::move(latest.text);
    followers_ += other == leader_ ? 0 : 1;
    return true;
  };
  std::vector<int> awaited(notes.size());
  std::iota(awaited.begin(), awaited.end(), 0);
  const auto all_settled = [&] {
    std::erase_if(awaited, is_settled);
    return awaited.empty();
  };
  connection_->poll(all_settled, patience_.value_or(connection_->timeout));
  return notes;
}

void Meeting::announce(bool has_succeeded) const {
  if (!connection_) return;
  connection_->put(key("outcome"), has_succeeded ? "saved" : "failed");
  // The leader may host the store, so it stays a little for the others to read that.
  const auto all_left = [&] { return connection_->add(key("left"), 0) >= followers_; };
  if (followers_ > 0) connection_->poll(all_left, std::chrono::seconds(2));
}

void Meeting::await_leader() const {
  if (!connection_->poll([&] { return connection_->has(key("outcome")); }))
    raise(silence_of({leader_}, connection_->timeout));
  const bool has_succeeded = connection_->get({key("outcome")}).front() == "saved";
  connection_->add(key("left"), 1);
  if (!has_succeeded) fail(Code::io, "it failed on rank ", leader_);
}

}  // namespace optstate::detail
