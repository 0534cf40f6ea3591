#include "formats/registry.hpp"

#include "formats/native/native.hpp"
#include "formats/sharded/sharded_files.hpp"
#include "state/walk.hpp"
#include "storage/posix/atomic_file.hpp"
#include "storage/reading_pass.hpp"

namespace optstate::detail {
namespace {

namespace fs = std::filesystem;

template <class Fits>
std::optional<Format> find_format(const Fits& fits) {
  const auto found = std::ranges::find_if(all_formats(), fits);
  return found == all_formats().end() ? std::nullopt : std::optional(*found);
}

Format format_of_file(const Input& file) {
  const std::string start = file.read_text(0, std::min<std::uint64_t>(file.size(), 64));
  if (start.empty()) fail(Code::damaged, "the file is empty");
  const auto fits = [&](const Format& each) { return each.has_magic && each.has_magic(start); };
  if (const std::optional<Format> format = find_format(fits)) return *format;
  if (start.starts_with("version https://git-lfs"))
    fail(Code::bad_format, "it is a Git LFS pointer; run git lfs pull");
  if (start.starts_with("\x1f\x8b"))
    fail(Code::bad_format, "it is compressed with gzip; unpack it first");
  fail(Code::bad_format,
       "it is not a checkpoint of optstate, torch.save, torch::save or safetensors");
}

std::optional<Format> format_of_directory(const Location& path) {
  return find_format(
      [&](const Format& each) { return each.is_directory() && each.has_index(path); });
}

[[noreturn]] void refuse_directory(const Location& path) {
  std::vector<std::string> names = path.list();
  const auto is_part = [](const std::string& listed) {
    const std::string name = target_of_temporary(listed).value_or(listed);
    // Weights with no index are checkpoints of their own.
    return !name.ends_with(".safetensors") &&
           find_format([&](const Format& each) { return each.set && each.set->is_part(name); });
  };
  if (std::ranges::any_of(names, is_part)) {
    fail(Code::io,
         "it is a directory with no checkpoint's manifest; a first save that did not finish leaves "
         "none");
  }
  std::erase_if(names, [&](const std::string& name) {
    if (format_for(name) || name.ends_with(".index.json")) return false;
    const auto has_index = [&](const Format& each) {
      return each.set && (path / name / each.set->index).is_taken();
    };
    return !path.traits().is_cheap_to_ask || !find_format(has_index);
  });
  if (names.empty()) fail(Code::io, "it is a directory with no checkpoint in it");
  fail(Code::io, "it is a directory with ", counted(names.size(), "checkpoint"), "; name one",
       names.back().starts_with("step-") ? ", or resume with a CheckpointDirectory" : "", ": ",
       last_ones_joined(names));
}

}  // namespace

void require_plain_tensors(const Document& document) {
  Problems problems;
  visit_tensors(document, [&](const Trail& trail, const Value& tensor) {
    try {
      if (tensor.is<at::Tensor>()) require_plain(tensor.as<at::Tensor>());
    } catch (const Error& error) {
      problems.push_back(error.problems().front());
      problems.back().path = trail.path();
    }
  });
  if (!problems.empty()) throw Error("", std::move(problems));
}

std::optional<Format> format_for(const std::filesystem::path& path, FileFormat asked) {
  // As in model_best.pth.tar, which is no tar archive.
  const auto lower = [](std::string text) {
    std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
    return text;
  };
  const std::filesystem::path name = lower(path.filename());
  const std::string extension = (name.extension() == ".tar" ? name.stem() : name).extension();
  return find_format([&](const Format& each) {
    if (asked != FileFormat::automatic) return each.option == asked;
    return !extension.empty() && std::ranges::count(each.extensions, extension) > 0;
  });
}

Opened open_checkpoint(const Location& given, OptimizerDicts dicts) {
  const Location path = given.absolute();
  const std::shared_ptr<Input> file = path.open();
  const std::optional<Format> format = file ? format_of_file(*file) : format_of_directory(path);
  if (!format) refuse_directory(path);
  Document document;
  ReadingPass::run([&](ReadingPass&) { document = format->read({path, file, dicts}); });
  return {*format, std::move(document), path};
}

Document read_part(const Location& directory, const std::string& name,
                   const std::shared_ptr<OpenFiles>& pool) {
  const std::shared_ptr<Input> file = directory.open_part(name, pool);
  const Format format = format_of_file(*file);
  if (format.is_directory()) fail(Code::bad_format, "it is JSON, and holds no tensors");
  return format.read({directory / name, file, OptimizerDicts::to_tables});
}

// Problems that follow from damage may stand beside it.
bool is_damage(const Error& error) {
  return error.code() != Code::partly_loaded &&
         std::ranges::any_of(error.problems(), [](const Problem& problem) {
           return problem.code == Code::damaged || problem.code == Code::bad_format;
         });
}

Labels labels_of(const Location& checkpoint) {
  const std::shared_ptr<Input> file = checkpoint.open();
  return read_labels(*(file ? file : checkpoint.open_part(kShardManifest)));
}

void require_possible(LoadMode mode, const Location& location) {
  if (mode == LoadMode::map && !location.traits().can_map)
    fail(Code::unsupported, "the mode map needs a file on the local disk; use another mode");
}

Write writer_for(const Format& format, const Location& path, Document document, Labels labels) {
  return format.writer({path, std::move(document), std::move(labels)});
}

}  // namespace optstate::detail
