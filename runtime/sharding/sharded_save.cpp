#include "sharding/sharded_save.hpp"

#include <algorithm>
#include <cstdio>

#include "formats/dcp/dcp_leaves.hpp"
#include "formats/dcp/dcp_ranks.hpp"
#include "formats/layouts/select.hpp"
#include "formats/native/native.hpp"
#include "formats/sharded/sharded_files.hpp"
#include "sharding/merge.hpp"
#include "sharding/save_plan.hpp"
#include "state/failure.hpp"
#include "state/interruption.hpp"
#include "storage/posix/file.hpp"

namespace optstate::detail {

/// What a rank keeps from one save to the next.
struct EarlierSave {
  std::string plan_name;
  std::string layout;
  Numbers shared;
  SavePlan plan;  // On rank 0.
};

namespace {

std::shared_ptr<EarlierSave> take_earlier_save(Connection* connection, const std::string& entries) {
  if (connection != nullptr) {
    const std::scoped_lock lock(connection->earlier_saves_mutex);
    if (auto node = connection->earlier_saves.extract(entries)) return std::move(node.mapped());
  }
  return std::make_shared<EarlierSave>();
}

void keep_save(Connection* connection, const std::string& entries,
               std::shared_ptr<EarlierSave> save) {
  constexpr std::size_t kMostKept = 4;  // A run may save its model alone now and then.
  if (connection == nullptr) return;
  const std::scoped_lock lock(connection->earlier_saves_mutex);
  if (connection->earlier_saves.size() >= kMostKept) connection->earlier_saves.clear();
  connection->earlier_saves[entries] = std::move(save);
}

class ShardedSave {
 public:
  ShardedSave(const ShardedTarget& target, Collective& collective)
      : target_(target),
        directory_(target.directory),
        collective_(collective),
        files_(directory_, target.dcp_keys ? kDcpSet : kShardedSet) {}

  // Returns what this rank writes.
  Document plan(const Share& share, int max_threads) {
    const auto earlier = take_earlier_save(collective_.connection(), share.entry_names());
    offer(share, *earlier);
    const Fingerprints fingerprints{share.fingerprints(earlier->shared, max_threads)};
    const Fingerprints::Reply reply = collective_.exchange(fingerprints, [&](const auto& inbox) {
      orders_ = earlier->plan.assign_writers(inbox, random_suffix());
      if (!orders_.drifted.empty() && !target_.allow_replica_drift)
        throw Error("", orders_.drifted, kDriftHint);
      if (target_.hooks.starting) target_.hooks.starting();
      files_.begin();
      (target_.dcp_keys ? require_room_for_dcp : require_room_for_sharded)(directory_);
      return std::move(orders_.replies);
    });
    id_ = reply.id;
    Document document = share.document(earlier->shared, reply.written);
    keep_save(collective_.connection(), share.entry_names(), earlier);
    return document;
  }

  void write(const Document& document, const WorkOptions& work) {
    try {
      const Written written = write_own_files(document, work);
      collective_.exchange(written, [&](const Inbox<Written>& inbox) {
        if (!target_.hooks.spread) require_rank_files(directory_, inbox.size(), id_);
        for (int rank = 0; rank < inbox.size(); ++rank) {
          checksums_.push_back(inbox.from(rank).checksum);
          non_finite_ |= static_cast<NonFinite>(inbox.from(rank).non_finite);
        }
        return std::vector<Nothing>(1);
      });
      if (target_.hooks.spread) target_.hooks.spread(collective_, id_);
    } catch (...) {
      // Unless the round's outcome is unknown, it has failed or will, and no manifest names the
      // files.
      if (!collective_.is_cut_off()) remove_files_of(collective_.rank());
      throw;
    }
  }

  void commit() {
    const Uninterruptible briefly;
    const Document manifest = std::move(orders_.index).finish(id_, checksums_);
    if (target_.dcp_keys) {
      commit_dcp_ranks(directory_, files_, manifest, merged_for_dcp(manifest));
    } else {
      files_.commit(rank_files(collective_.size(), id_), [&] {
        write_shard_manifest(directory_, manifest,
                             {target_.labels.score, non_finite_, {}, target_.labels.is_compressed});
      });
    }
    if (orders_.drifted.empty()) return;
    const Error note("optstate: " + directory_.text() + " has only the first rank's copy",
                     orders_.drifted);
    std::fprintf(stderr, "%s\n", note.what());
  }

 private:
  Written write_own_files(const Document& document, const WorkOptions& work) const {
    const int rank = collective_.rank();
    if (target_.dcp_keys)
      return {static_cast<std::int64_t>(write_dcp_rank(directory_, rank, id_, document, work))};
    const Header header = NativeImage(document, {.watched = target_.labels.watched,
                                                 .is_compressed = target_.labels.is_compressed})
                              .replace(directory_.part(rank_file_name(rank, id_)), work);
    return {static_cast<std::int64_t>(header.checksum), header.non_finite};
  }

  void remove_files_of(int rank) const {
    for (const std::string& name :
         target_.dcp_keys ? dcp_rank_files(rank, id_) : NameSet{rank_file_name(rank, id_)})
      quietly([&] { (directory_ / name).remove(); });
  }

  Document merged_for_dcp(const Document& manifest) const {
    try {
      Problems apart;
      Document whole =
          merge_sharded({Format::sharded, manifest, directory_}, apart, Copies::united);
      require_merged(std::move(apart));
      return placed_at_keys(std::move(whole), *target_.dcp_keys, dcp_root);
    } catch (const Error&) {
      for (int rank = 0; rank < collective_.size(); ++rank) remove_files_of(rank);
      throw;
    }
  }

  void offer(const Share& share, EarlierSave& earlier) {
    // Only the last part of the path, since machines may mount the file system in different places.
    Offer offer{.directory = (directory_.path() / "").lexically_normal().parent_path().filename(),
                .plan = earlier.plan_name,
                .layout = share.layout(),
                .options = share.options(),
                .mesh = share.mesh()};
    if (std::exchange(earlier.layout, offer.layout) == offer.layout) offer.layout.clear();
    const auto decide = [&](const Inbox<Offer>& inbox) { return earlier.plan.take_offers(inbox); };
    Offer::Reply reply = collective_.exchange(offer, decide);
    if (reply.wants_layout) {
      offer.layout = earlier.layout;
      reply = collective_.exchange(offer, decide);
    }
    if (std::exchange(earlier.plan_name, reply.plan) != reply.plan)
      earlier.shared = std::move(reply.shared);
  }

  const ShardedTarget& target_;
  const Location& directory_;
  Collective& collective_;
  std::string id_;
  // On rank 0.
  SavePlan::Orders orders_;
  Numbers checksums_;
  NonFinite non_finite_ = 0;
  FileSet files_;
};

}  // namespace

void save_sharded(const ShardedTarget& target, const Share& share, Collective& collective,
                  const WorkOptions& work) {
  ShardedSave save(target, collective);
  save.write(save.plan(share, work.max_threads), work);
  if (collective.rank() == 0) {
    save.commit();
    if (target.hooks.committed) target.hooks.committed();
  }
  target.hooks.finished ? target.hooks.finished(collective) : collective.agree();
}

}  // namespace optstate::detail
