#include "optstate/read_write.hpp"

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include <deque>

#include "device/damage.hpp"
#include "device/transfer.hpp"
#include "formats/layouts/python_layout.hpp"
#include "formats/layouts/select.hpp"
#include "pipeline/read_tree.hpp"
#include "pipeline/save/save.hpp"
#include "sharding/merge.hpp"
#include "state/walk.hpp"

namespace optstate {
namespace detail {
namespace {

// A reader gets each tensor on the CPU, with memory of its own.
void drop_records(Value& entry) {
  if (!entry.is<Map>()) return;
  for (const char* key : {kDevicesKey, kViewsKey}) entry.as<Map>().erase(key);
}

// A part of a tree, which is written as it is.
class TreeParticipant final : public Participant {
 public:
  explicit TreeParticipant(const Value& value) : value_(value) {}

  Description describe() override { return {Role::tree}; }
  Entry capture(const SaveOptions& /*options*/) override { return value_; }
  void plan(Entry& /*saved*/, Load& /*load*/) override {
    fail(Code::usage, "a tree is read, not loaded");
  }

 private:
  const Value& value_;
};

Value stored_tree(const Location& source, const std::string& key) {
  Opened opened = open_checkpoint(source, OptimizerDicts::as_saved);
  Document document = std::move(opened.document);
  if (opened.format == Format::sharded) {
    Problems apart;
    document = merge_sharded({opened.format, document, opened.location}, apart);
    keep_those_under(key, apart);
    require_merged(std::move(apart));
  }
  for (auto& [name, entry] : document) {
    Value* const value = std::get_if<Value>(&entry);
    take_record(entry, kViewsKey);
    if (value == nullptr) continue;
    drop_records(*value);
    if (name != kRootEntry || !value->is<Map>()) continue;
    for (auto& item : value->as<Map>()) drop_records(item.second);
  }
  return tree_at(std::move(document), key);
}

Value with_tensors_read(Value tree, const ReadOptions& options, bool& could_not_map) {
  const Entry stored = tree;
  Expected expected;
  visit_tensors(stored, [&](const Trail&, const Value& tensor) { expected.add(tensor); });
  Transfer transfer(options.mode == LoadMode::map ? LoadMode::map : LoadMode::direct,
                    options.verify_payload, {options.max_threads, options.progress}, expected);
  replace_tensors(tree, [&](const Value& tensor) { return transfer.place(tensor, {}); });
  const std::vector<Damage> damage = transfer.read();
  if (!damage.empty()) throw Error("", name_damage(damage, {{options.key, &stored}}));
  could_not_map = transfer.could_not_map();
  return tree;
}

}  // namespace

Value read_tree(const std::filesystem::path& path, const ReadOptions& options, const Run& run) {
  const c10::InferenceMode training(false);
  const at::NoGradGuard no_grad;
  Value tree;
  bool could_not_map = false;
  naming_action("cannot read " + path.string(), [&] {
    if (options.mode == LoadMode::in_place)
      fail(Code::usage,
           "the mode in_place needs live tensors, and read() has none; use another mode, or load a "
           "Checkpoint");
    const Location source(path, options.storage);
    require_possible(options.mode, source);
    tree = with_tensors_read(stored_tree(source, options.key), options, could_not_map);
  });
  if (could_not_map) run.warn({}, kCouldNotMap);
  return tree;
}

}  // namespace detail

Value read(const std::filesystem::path& path, const ReadOptions& options) {
  return detail::read_tree(path, options, detail::Run{{}});
}

void write(const std::filesystem::path& path, const Value& tree, const WriteOptions& options) {
  std::deque<detail::TreeParticipant> parts;
  std::vector<detail::Member> members;
  if (detail::has_entries(tree)) {
    for (const auto& [key, value] : tree.as<Map>())
      members.push_back({key.name(), &parts.emplace_back(value)});
  } else {
    members.push_back({detail::kRootEntry, &parts.emplace_back(tree)});
  }
  detail::save_file(path, members,
                    {.max_threads = options.max_threads,
                     .progress = options.progress,
                     .format = options.format,
                     .storage = options.storage,
                     .compress = options.compress});
}

}  // namespace optstate
