#include "formats/registry.hpp"

#include "formats/dcp/dcp.hpp"
#include "formats/layouts/python_layout.hpp"
#include "formats/native/native.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/sharded/sharded_files.hpp"
#include "formats/torch/torch_files.hpp"
#include "state/walk.hpp"
#include "storage/posix/atomic_file.hpp"

namespace optstate::detail {
namespace {

namespace fs = std::filesystem;

Format detect_format(const Input& file) {
  const std::string start = file.read_text(0, std::min<std::uint64_t>(file.size(), 64));
  if (start.empty()) fail(Code::damaged, "the file is empty");
  if (kMagic.starts_with(start.substr(0, kMagic.size()))) return Format::native;
  if (start.starts_with("PK\x03\x04")) return Format::torch_zip;
  if (start.size() > 8 && start[7] == '\0' && start[8] == '{') return Format::safetensors;
  if (start[0] == '\x80' && start.find(kLegacyMagic) != std::string::npos)
    return Format::torch_legacy;
  if (start.starts_with("version https://git-lfs"))
    fail(Code::bad_format, "it is a Git LFS pointer; run git lfs pull");
  if (start.starts_with("\x1f\x8b"))
    fail(Code::bad_format, "it is compressed with gzip; unpack it first");
  fail(Code::bad_format,
       "it is not a checkpoint of optstate, torch.save, torch::save or safetensors");
}

[[noreturn]] void refuse_directory(const Location& path) {
  std::vector<std::string> names = path.list();
  const auto is_rank_file = [](const std::string& name) {
    return name.starts_with("rank-") && name.ends_with(".optstate");
  };
  if (std::ranges::any_of(names, [&](const std::string& name) {
        return is_rank_file(target_of_temporary(name).value_or(name)) || name.ends_with(".distcp");
      })) {
    fail(Code::io,
         "it is a directory with no checkpoint's manifest; a first save that did not finish leaves "
         "none");
  }
  std::erase_if(names, [&](const std::string& name) {
    const fs::path extension = fs::path(name).extension();
    if (format_for(name) || extension == ".ckpt" || extension == ".bin") return false;
    return !path.is_local() || !(path / name / kDcpMetadata).is_taken();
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

std::string_view name_of(Format format) {
  constexpr std::array kNames = {"optstate",    "torch zip", "torch legacy",
                                 "safetensors", "dcp",       "optstate sharded"};
  return kNames.at(static_cast<std::size_t>(format));
}

std::optional<Format> format_for(const std::filesystem::path& path, FileFormat asked) {
  const auto is = [&](FileFormat format, const char* extension) {
    return asked == format || (asked == FileFormat::automatic && path.extension() == extension);
  };
  if (asked == FileFormat::dcp) return Format::dcp;
  if (is(FileFormat::torch, ".pt") || is(FileFormat::torch, ".pth")) return Format::torch_zip;
  if (is(FileFormat::safetensors, ".safetensors")) return Format::safetensors;
  return is(FileFormat::optstate, ".optstate") ? std::optional(Format::native) : std::nullopt;
}

Opened open_checkpoint(const Location& given, OptimizerDicts dicts) {
  const Location path = given.absolute();
  const auto foreign = [&](Format format, Value root) -> Opened {
    if (dicts == OptimizerDicts::to_tables) return {format, document_of(std::move(root)), path};
    Opened opened{.format = format, .location = path};
    opened.document.insert(kRootEntry, std::move(root));
    return opened;
  };
  const std::shared_ptr<Input> file = path.open();
  if (file == nullptr) {
    if (is_sharded(path)) return {Format::sharded, read_shard_manifest(path), path};
    if (is_dcp(path)) return foreign(Format::dcp, read_dcp(path));
    refuse_directory(path);
  }
  const Format format = detect_format(*file);
  switch (format) {
    case Format::native: return {format, read_native(file), path};
    case Format::torch_zip: return foreign(format, read_torch_zip(file, {0, file->size()}));
    case Format::torch_legacy: return foreign(format, read_torch_legacy(file));
    default: return {format, read_safetensors(file), path};
  }
}

std::optional<double> score_of(const Location& checkpoint) {
  const std::shared_ptr<Input> file = checkpoint.open();
  return read_score(*(file ? file : checkpoint.open_part(kShardManifest)));
}

void require_possible(LoadMode mode, const Location& location) {
  if (mode == LoadMode::map && !location.is_local())
    fail(Code::unsupported, "the mode map needs a file on the local disk; use another mode");
}

Write writer_for(Format format, const Location& path, Document document,
                 std::optional<double> score) {
  if (format == Format::native) {
    return [path, image = std::make_shared<NativeImage>(document, score)](const WorkOptions& work) {
      image->replace(path, work);
    };
  }
  require_plain_tensors(document);
  if (format == Format::torch_zip) {
    return [path, root = root_of(document)](const WorkOptions& work) {
      ZipImage image;
      add_torch_zip(image, root);
      image.replace(path, work);
    };
  }
  return [format, path, kept = std::move(document)](const WorkOptions& work) {
    (format == Format::dcp ? write_dcp : write_safetensors)(path, kept, work);
  };
}

}  // namespace optstate::detail
