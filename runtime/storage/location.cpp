#include "storage/location.hpp"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "state/failure.hpp"

namespace optstate::detail {

namespace fs = std::filesystem;

namespace {
thread_local std::uint64_t bytes_replaced = 0;
}

Location::Location(fs::path path, Storage* storage)
    : path_(std::move(path)), volume_(volume_of(storage)) {
  // In a store, a directory is only a prefix, to which the slash does not belong.
  if (volume_.get() == &local_storage()) return;
  std::string name = text();
  while (name.ends_with('/') && !name.ends_with("://")) name.pop_back();
  path_ = name;
}

Location Location::part(const std::string& name, FileRole role) const {
  Location child = *this / name;
  child.role_ = role;
  return child;
}

std::shared_ptr<Input> Location::open_part(const std::string& name,
                                           const std::shared_ptr<OpenFiles>& pool) const {
  require_inside_directory(name);
  std::shared_ptr<Input> file = volume_->input_if_there(path_ / name, pool);
  if (!file) fail(Code::damaged, "the file is missing");
  file->part_name = name;
  return file;
}

void Location::replace(std::uint64_t size, const std::function<void(Output&)>& fill) const {
  const std::unique_ptr<Output> output = volume_->output(path_, size, Sized::exactly, role_);
  fill(*output);
  output->publish();
  bytes_replaced += size;
}

bool Location::replace_up_to(std::uint64_t most,
                             const std::function<std::uint64_t(Output&)>& fill) const {
  const std::unique_ptr<Output> output = volume_->output(path_, most, Sized::at_most, role_);
  if (output == nullptr) return false;
  const std::uint64_t size = fill(*output);
  output->publish();
  bytes_replaced += size;
  return true;
}

void Location::replace(std::string_view bytes) const {
  replace(bytes.size(), [&](Output& file) { file.write(0, std::as_bytes(std::span(bytes))); });
}

std::vector<std::string> Location::list() const {
  std::vector<std::string> names;
  for (const auto& child : volume_->children(path_)) names.push_back(child.first);
  return names;
}

std::vector<std::pair<std::string, bool>> Location::list_kinds(
    const std::function<bool(const std::string&)>& wanted) const {
  std::vector<std::pair<std::string, bool>> kinds;
  for (const auto& [name, kind] : volume_->children(path_)) {
    if (wanted(name)) kinds.emplace_back(name, kind ? *kind : (*this / name).is_directory());
  }
  return kinds;
}

std::uint64_t bytes_written_by(const std::function<void()>& body) {
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(bytes_replaced, 0)] { bytes_replaced = outer; });
  body();
  return bytes_replaced;
}

void require_inside_directory(const std::string& name) {
  const fs::path path(name);
  const bool goes_up = std::ranges::count(path, fs::path("..")) > 0;
  if (name.empty() || path.is_absolute() || goes_up || name.find('\0') != std::string::npos)
    fail(Code::bad_format, "it names the file '", name.substr(0, 200), "', outside its directory");
}

void naming_file(const std::string& name, const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    Problems problems = error.problems();
    for (Problem& problem : problems) {
      // Inside a checkpoint's own metadata, such a fault is no mismatch with the model.
      if (problem.code == Code::missing || problem.code == Code::wrong_type ||
          problem.code == Code::bad_value) {
        problem.code = Code::bad_format;
      }
      problem.message = "in " + name + ", " +
                        to_string(Problem{.path = problem.path, .message = problem.message});
      problem.path.clear();
    }
    throw Error("", std::move(problems));
  }
}

void quietly(const std::function<void()>& tidy_up) {
  for (int attempt = 0; attempt < 2; ++attempt) {
    try {
      return tidy_up();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }
}

}  // namespace optstate::detail
