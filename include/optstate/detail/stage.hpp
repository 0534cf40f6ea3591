#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <typeinfo>
#include <vector>

#include "optstate/detail/adapter.hpp"
#include "optstate/value.hpp"

namespace optstate::detail {

class Load;
class Aliases;

/// A change that may fail, and so cannot wait for the commits.
struct Undoable {
  std::function<void()> apply;
  std::function<void()> undo;
};

/// A position in a value that is being loaded. Failures become the load's problems.
class Stage {
 public:
  Stage(Load& load, Aliases& aliases, std::vector<Undoable>& steps);

  Load& load() const { return *load_; }
  const Path& path() const { return path_; }

  Stage at(KeyView key) const;
  /// Collects changes in `commits`, for an object that is not live yet.
  Stage into(std::vector<Commit>& commits) const;
  /// Reads tensors at once, for code that looks at their data.
  Stage eagerly() const;
  bool is_eager() const { return eager_; }
  /// Reports nothing.
  Stage quietly() const;
  /// For the items of a container. It reports a change of size, and nothing inside a long one.
  Stage among(std::size_t size_before, std::size_t size_after) const;
  /// Lists a short value that changes.
  void report(const Value& before, const Value& after) const;

  /// Runs `action`, and records what it throws. Returns whether it succeeded.
  bool attempt(const std::function<void()>& action) const;
  std::size_t problem_count() const;
  /// False after a dry run has passed over a tensor that eagerly() would have read.
  bool has_data(const Value& saved) const;
  void on_commit(Commit commit) const { commits_->push_back(std::move(commit)); }
  /// An eager stage applies it at once.
  void on_apply(Undoable step) const;

  /// Each is null, with a problem recorded, if `saved` is something else.
  const std::vector<Value>* items(const Value& saved, std::optional<std::size_t> count) const;
  const Map* entries(const Value& saved) const;
  /// Also applies the missing and unexpected policies.
  const Map* fields(const Value& saved, std::span<const std::string_view> names) const;

  /// For a map's tensor that the file lacks: one that is being trained follows the missing policy.
  bool keeps_missing(KeyView key, const at::Tensor& live) const;

  /// The tensor that will hold `saved`: `live` itself, or a new one on its device.
  at::Tensor tensor(const Value& saved, const at::Tensor& live) const;
  /// `saved` with its tensors on the devices that they were saved from.
  Value value(const Value& saved) const;

  /// For a container of numbers. Nothing if `saved` is no tensor. Throws Error for one that is no
  /// list of numbers, or not of the wanted length.
  static std::optional<std::size_t> count_of(const Value& saved, std::optional<std::size_t> wanted);
  bool can_fill(const Value& saved, at::ScalarType dtype) const;
  void fill(const Value& saved, const at::Tensor& memory) const;
  /// Read at once, and contiguous. Throws Error for a number that the dtype cannot hold.
  at::Tensor numbers(const Value& saved, at::ScalarType dtype) const;

 private:
  Load* load_;
  Aliases* aliases_;
  std::vector<Undoable>* steps_;
  std::vector<Commit>* commits_;
  Path path_;
  bool eager_ = false;
  bool quiet_ = false;
};

/// An object that saves and loads itself through libtorch's archives.
struct ArchiveMethods {
  std::function<void(torch::serialize::OutputArchive&)> save;
  std::function<void(torch::serialize::InputArchive&)> load;
  const std::type_info* type;
};
void stage_archive(const Value& saved, const ArchiveMethods& object, const Stage& here);

}  // namespace optstate::detail
