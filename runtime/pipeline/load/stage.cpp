#include "optstate/detail/stage.hpp"

#include <algorithm>

#include "optstate/detail/access.hpp"
#include "optstate/detail/kinds.hpp"
#include "pipeline/entries/shared_tensors.hpp"
#include "pipeline/load/aliases.hpp"
#include "pipeline/load/staging.hpp"
#include "pipeline/load/unmatched.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// Such a tensor must stay the one that its optimizer or module holds, even while it is frozen.
bool is_trained(const at::Tensor& tensor, Load& load) {
  if (!tensor.defined()) return false;
  // So must a shard stay the one that was declared.
  const Ranks* const ranks = load.options.ranks;
  if (ranks != nullptr && Access::shards(*ranks).contains(tensor.unsafeGetTensorImpl()))
    return true;
  return (tensor.requires_grad() && tensor.is_leaf()) ||
         (tensor.use_count() > 1 && load.is_held(tensor));
}

// Filling such a tensor would also change whatever else refers to its memory.
bool is_shared(const at::Tensor& tensor) {
  return tensor.use_count() > 1 || (tensor.has_storage() && tensor.storage().use_count() > 1);
}

}  // namespace

Stage::Stage(Load& load, Aliases& aliases, std::vector<Undoable>& steps)
    : load_(&load), aliases_(&aliases), steps_(&steps), commits_(&load.commits) {}

Stage Stage::at(KeyView key) const {
  Stage child = *this;
  child.path_.emplace_back(key.owned());
  return child;
}

Stage Stage::into(std::vector<Commit>& commits) const {
  Stage other = *this;
  other.commits_ = &commits;
  return other;
}

Stage Stage::eagerly() const {
  Stage other = *this;
  other.eager_ = true;
  return other;
}

Stage Stage::quietly() const {
  Stage other = *this;
  other.quiet_ = true;
  return other;
}

Stage Stage::among(std::size_t size_before, std::size_t size_after) const {
  if (!quiet_ && size_before != size_after) {
    const std::string name = path_.empty() ? "size()" : to_string(path_) + ".size()";
    load_->report.changed.push_back({load_->labelled(name), size_before, size_after});
  }
  return std::max(size_before, size_after) > kShortList ? quietly() : *this;
}

void Stage::report(const Value& before, const Value& after) const {
  constexpr std::size_t kMostLetters = 256;  // A Saver's longer text is a state, and no setting.
  if (quiet_ || !is_short(before) || !is_short(after) || before == after ||
      (eager_ && after.is<std::string>() && after.as<std::string>().size() > kMostLetters))
    return;
  load_->report.changed.push_back({load_->labelled(to_string(path_)), before, after});
}

void Stage::on_apply(Undoable step) const {
  if (eager_) return step.apply();
  load_->has_entries_to_apply = true;
  steps_->push_back(std::move(step));
}

bool Stage::attempt(const std::function<void()>& action) const {
  Problems problems;
  try {
    action();
  } catch (const Error& error) {
    problems = error.problems();
  } catch (const c10::Error& error) {
    problems.push_back({.code = Code::bad_value, .message = error.what_without_backtrace()});
  } catch (const std::exception& error) {
    problems.push_back({.code = Code::bad_value, .message = error.what()});
  }
  for (Problem& problem : problems) {
    if (problem.path.empty()) problem.path = path_;
    load_->add(problem);
  }
  return problems.empty();
}

std::size_t Stage::problem_count() const { return load_->problem_count(); }

bool Stage::has_data(const Value& saved) const {
  return !load_->options.dry_run || !holds_tensor(saved);
}

const std::vector<Value>* Stage::items(const Value& saved, std::optional<std::size_t> count) const {
  const Object* const object = saved.get_if<Object>();
  const bool is_python_set = object != nullptr && object->arguments.size() == 1 &&
                             (object->name == "set" || object->name == "frozenset");
  const std::vector<Value>* const found = items_of(is_python_set ? object->arguments[0] : saved);
  if (found != nullptr && found->size() == count.value_or(found->size())) return found;
  load_->add(mismatch(found ? Code::wrong_shape : Code::wrong_type, path_, "is", to_string(saved),
                      count ? "a list of " + counted(*count, "item") : "a list"));
  return nullptr;
}

const Map* Stage::entries(const Value& saved) const {
  return attempt([&] { saved.as<Map>(); }) ? saved.get_if<Map>() : nullptr;
}

const Map* Stage::fields(const Value& saved, std::span<const std::string_view> names) const {
  const Map* const found = entries(saved);
  if (found == nullptr) return nullptr;
  std::vector<std::string> missing;
  for (const std::string_view name : names) {
    if (!found->contains(name)) missing.emplace_back(name);
  }
  std::vector<std::string> unexpected;
  for (const auto& entry : *found) {
    const Key& key = entry.first;
    if (!key.is_name() || std::ranges::count(names, key.name()) == 0)
      unexpected.push_back(to_string(key));
  }
  report_unmatched(missing, unexpected, path_, "the struct", /*suggest=*/false, *load_);
  return found;
}

bool Stage::keeps_missing(KeyView key, const at::Tensor& live) const {
  if (is_trained(live, *load_))
    report_unmatched({to_string(key.owned())}, {}, path_, "the map", /*suggest=*/false, *load_);
  return is_trained(live, *load_);
}

at::Tensor Stage::tensor(const Value& saved, const at::Tensor& live) const {
  at::Tensor result;
  attempt([&] {
    if (saved.is<None>() && (eager_ || !is_trained(live, *load_))) return;
    const std::optional<TensorInfo> info = info_of(saved);
    if (!info) raise(mismatch(Code::wrong_type, {}, "is", to_string(saved), "a tensor"));
    if (eager_) {
      if (const Value data = value(saved); data.is<at::Tensor>()) result = data.as<at::Tensor>();
      return;
    }
    Target target{
        .device = live.defined() ? live.device() : load_->home_of(saved),
        .keep_identity = is_trained(live, *load_) || aliases_->must_fill(live, saved, *load_)};
    if (target.keep_identity || load_->options.mode == LoadMode::in_place || !is_shared(live))
      target.live = live;
    if (target.keep_identity && info->shape != live.sizes() && info->dtype == live.scalar_type() &&
        !info->sparse && load_->resizes.policy_for(live) != OptionPolicy::require_equal) {
      load_->resizes.stage(saved, live, Trail(to_string(path_)), *load_);
      result = live;
      return;
    }
    if (target.keep_identity && (info->shape != live.sizes() || info->dtype != live.scalar_type() ||
                                 info->sparse != live.is_sparse())) {
      Problem problem =
          mismatch(info->shape != live.sizes() ? Code::wrong_shape : Code::wrong_dtype, {}, "is",
                   to_string(saved), dtype_name(live.scalar_type()) + shape_text(live.sizes()));
      if (!is_trained(live, *load_))
        problem.message += c10::str(", since other code shares its memory", kCloneCure);
      raise(std::move(problem));
    }
    result = load_->place(saved, target, Trail(to_string(path_)));
  });
  return result;
}

Value Stage::value(const Value& saved) const {
  Value copy = saved;
  if (load_->options.dry_run) {
    replace_tensors(copy, [](const Value&) { return Value(); });
  } else if (eager_) {
    load_->read_now(LoadMode::direct,
                    [&](const TensorReplacer& read) { replace_tensors(copy, read); });
  } else {
    replace_tensors(copy, [&](const Value& tensor) {
      return load_->place(tensor, {load_->home_of(tensor)}, Trail(to_string(path_)));
    });
  }
  return copy;
}

}  // namespace optstate::detail
