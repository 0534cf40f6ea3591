// inspect and verify for a framework's folder, whose list names its files.
#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/input.hpp"
#include "formats/folder/file_list.hpp"
#include "state/size_text.hpp"

namespace optstate::cli {
namespace {

bool is_shard(const std::string& name) { return name.ends_with(".distcp"); }

// The first rank's shard stands for its directory.
bool stands_for_nothing(const std::string& name) {
  return is_shard(name) && !name.ends_with("__0_0.distcp");
}

// The files with checksums of their own have the optimizers, so only they take a kind and a schema.
Arguments for_listed(Arguments arguments, const detail::FileList::value_type& file) {
  arguments.input = arguments.input / file.first;
  if (is_shard(file.first)) arguments.input = arguments.input.parent();
  if (file.second.crcs) arguments.kind.clear(), arguments.schemas.clear();
  return arguments;
}

detail::FileList files_of(const Arguments& arguments) {
  if (!arguments.key.empty())
    detail::fail(Code::usage, "--key needs one of its files, not the folder");
  detail::FileSet(arguments.input, detail::kListedSet).finish_moving();
  return detail::read_file_list(arguments.input);
}

// A framework also gives names such as sampler.bin to files of other kinds.
bool opens_as_checkpoint(const detail::Location& file) {
  Problems problems;
  if (!detail::format_for(file.path())) return false;
  detail::collect_problems("", problems, [&] { detail::open_checkpoint(file); });
  return problems.empty();
}

std::string json_text(const nlohmann::json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/true);
}

}  // namespace

bool is_attached_folder(const detail::Location& path) {
  return path.is_directory() && (path / detail::kFileList).is_taken();
}

int inspect_attached(const Arguments& arguments) {
  const detail::FileList files = files_of(arguments);
  std::uint64_t total = 0;
  nlohmann::json sizes = nlohmann::json::object();
  for (const auto& [name, facts] : files) {
    total += facts.bytes;
    sizes[name] = facts.bytes;
  }
  if (arguments.json) {
    std::cout << R"({"format": "attach", "file_bytes": )" << total << R"(, "files": )"
              << json_text(sizes) << R"(, "checkpoints": {)";
  } else {
    std::cout << detail::escaped(arguments.input.text()) << ": a framework's folder, "
              << detail::size_text(total) << ", " << detail::counted(files.size(), "file") << '\n';
    for (const auto& [name, facts] : files)
      std::cout << "  " << detail::escaped(name) << ": " << detail::size_text(facts.bytes) << '\n';
  }
  const char* comma = "";
  for (const auto& file : files) {
    if (file.second.crcs && !file.first.ends_with(".safetensors")) continue;
    if (stands_for_nothing(file.first)) continue;
    std::cout << (arguments.json ? std::exchange(comma, ",") + json_text(file.first) + ": " : "\n");
    detail::naming_file(file.first, [&] { inspect(for_listed(arguments, file)); });
  }
  if (arguments.json) std::cout << "}}\n";
  return kFine;
}

int verify_attached(const Arguments& arguments) {
  const detail::FileList files = files_of(arguments);
  try {
    detail::require_intact_folder(arguments.input);
  } catch (const Error& error) {
    detail::fail(error.code(), error.what());  // Its action is the file's name.
  }
  std::string lines;
  std::string unchecked;
  for (const auto& file : files) {
    const Arguments one = for_listed(arguments, file);
    const bool is_self_checked = !file.second.crcs;
    if (stands_for_nothing(file.first)) continue;
    if (!is_self_checked && !(arguments.finite && opens_as_checkpoint(one.input))) continue;
    detail::naming_file(file.first, [&] {
      const Verdict verdict = verdict_on(one);
      if (is_self_checked && !verdict.has_checksums)
        unchecked += ", but " + file.first + " has none";
      lines += verdict.optimizers;
    });
  }
  std::cout << detail::escaped(arguments.input.text()) << ": ok\n  all checksums of its "
            << detail::counted(files.size(), "file") << " match" << detail::escaped(unchecked)
            << (arguments.finite ? "\n  all tensors are finite" : "") << lines << '\n';
  return kFine;
}

}  // namespace optstate::cli
