#include "pipeline/tiers/durable_copy.hpp"

#include <algorithm>

#include "formats/native/native.hpp"
#include "formats/registry.hpp"
#include "formats/sharded/sharded_files.hpp"
#include "pipeline/tiers/file_copy.hpp"

namespace optstate::detail {
namespace {

Pin first_on_all_ranks(std::vector<Pin> waiting, const Inbox<ChooseCopy>& inbox) {
  for (int rank = 1; rank < inbox.size(); ++rank) {
    const Numbers theirs = inbox.from(rank).waiting;
    std::erase_if(waiting,
                  [&](const Pin& step) { return std::ranges::count(theirs, step->serial) == 0; });
  }
  return waiting.empty() ? nullptr : waiting.front();
}

void copy_checked(LocalFolder& folder, const LocalStep& step, const std::string& name,
                  const Location& target) {
  const NodeMap& nodes = folder.nodes();
  if (!folder.check(step, name))
    folder.fetch(step, name, nodes.holders(nodes.rank(), folder.replicas()));
  copy_bytes(*folder.place_of(step).open_part(name), target);
}

// For rank 0. The index is checked first, since its labels decide what the copy replaces.
ChooseCopy::Reply begin_copy(const LocalStep& step, LocalFolder& folder, Keeper& keeper,
                             const std::set<std::int64_t>& damaged) {
  const Location source = folder.place_of(step);
  const NonFinite found = read_labels(*source.open_part(step.index_name())).non_finite;
  const bool is_sharded = step.rank_count > 0;
  keeper.confirm_branch(step.branch);
  keeper.tolerate(static_cast<NonFinite>(step.tolerated));
  const Generation target =
      keeper.target_for(step.step, is_sharded ? StepForm::folder : StepForm::file,
                        damaged.contains(step.step) ? 0 : found);
  keeper.begin_save(target);
  return {step.serial, target, is_sharded ? id_of_document(read_shard_manifest(source)) : ""};
}

}  // namespace

void copy_durably(const std::vector<Pin>& waiting, Pin& chosen, LocalFolder& folder, Keeper& keeper,
                  std::set<std::int64_t> damaged, Collective& collective) {
  ChooseCopy own;
  for (const Pin& step : waiting) own.waiting.push_back(step->serial);
  ChooseCopy::Reply order = collective.exchange(own, [&](const Inbox<ChooseCopy>& inbox) {
    const Pin first = first_on_all_ranks(waiting, inbox);
    return std::vector{ChooseCopy::Reply{.serial = first ? first->serial : -1}};
  });
  if (order.serial < 0) return;
  chosen = waiting.at(std::ranges::find(own.waiting, order.serial) - own.waiting.begin());
  const LocalStep& step = *chosen;

  std::optional<FileSet> files;
  order = collective.exchange(ChooseCopy(), [&](const auto&) {
    const ChooseCopy::Reply reply = begin_copy(step, folder, keeper, damaged);
    if (step.rank_count > 0)
      files.emplace(keeper.files.place_of(reply.target), kShardedSet).begin();
    return std::vector{reply};
  });
  const Location target = keeper.files.place_of(order.target);
  const std::string own_file = rank_file_name(collective.rank(), order.id);
  if (step.rank_count == 0) {
    copy_checked(folder, step, step.index_name(), target);
  } else if (!(target / own_file).is_taken()) {  // Else an earlier attempt got this far.
    copy_checked(folder, step, own_file, target.part(own_file));
  }

  collective.exchange(Agree(), [&](const auto&) {
    if (files) {
      require_rank_files(target, collective.size(), order.id);
      files->commit(rank_files(collective.size(), order.id),
                    [&] { copy_checked(folder, step, kShardManifest, target / kShardManifest); });
    }
    damaged.erase(step.step);
    keeper.end_save(order.target, damaged);
    return std::vector<Nothing>(1);
  });
  if (order.target != keeper.files.current(step.step)) quietly([&] { keeper.files.list(); });
}

bool is_durable(const LocalStep& step, const LocalFolder& folder, const Keeper& keeper) {
  const Location place = keeper.files.place_of(step.step);
  try {
    const auto copy = (step.rank_count > 0 ? place / kShardManifest : place).open_if_there();
    return copy && read_header(*copy).checksum ==
                       read_header(*folder.place_of(step).open_part(step.index_name())).checksum;
  } catch (const Error&) {
    return false;  // A copy that was not needed does no harm.
  }
}

}  // namespace optstate::detail
