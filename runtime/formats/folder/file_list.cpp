#include "formats/folder/file_list.hpp"

#include "formats/safetensors/json_structure.hpp"
#include "state/failure.hpp"
#include "storage/checksum.hpp"
#include "storage/workers.hpp"

namespace optstate::detail {
namespace {

constexpr int kFileListVersion = 1;
constexpr std::uint64_t kCrcBlockBytes = std::uint64_t{32} << 20U;
constexpr std::uint64_t kCrcReadBytes = std::uint64_t{512} << 10U;

[[noreturn]] void refuse_listed(const Location& file, const std::string& how,
                                Code code = Code::damaged) {
  const std::string message = c10::str(how, "; resume from an older checkpoint, or delete ",
                                       kFileList, " if you changed this one");
  throw Error(file.text(), {{.code = code, .message = message}});
}

NameSet listed_names(const Location& folder) {
  NameSet names;
  for (const auto& [name, facts] : read_file_list(folder)) names.insert(name);
  return names;
}

// Replaces the checksums of each file that has some.
void compute_crcs(const Location& folder, FileList& files) {
  std::vector<std::pair<FileList::value_type*, std::size_t>> blocks;
  for (auto& file : files) {
    auto& [bytes, crcs] = file.second;
    if (!crcs) continue;
    crcs->assign((bytes + kCrcBlockBytes - 1) / kCrcBlockBytes, 0);
    for (std::size_t i = 0; i < crcs->size(); ++i) blocks.emplace_back(&file, i);
  }
  run_workers(blocks.size(), Bound::by_cpu, {}, 0, 0, [&](TaskQueue& queue) {
    std::vector<std::byte> buffer(kCrcReadBytes);
    while (const std::optional<std::size_t> task = queue.next(0)) {
      const auto& [file, block] = blocks[*task];
      const std::shared_ptr<Input> input = folder.open_part(file->first);
      const std::uint64_t end = std::min(file->second.bytes, (block + 1) * kCrcBlockBytes);
      std::uint64_t& crc = file->second.crcs.value()[block];
      for (std::uint64_t offset = block * kCrcBlockBytes; offset < end; offset += kCrcReadBytes) {
        const std::span bytes = std::span(buffer).first(std::min(kCrcReadBytes, end - offset));
        input->read(offset, bytes);
        crc = join_crc32(crc, checksum_of(Checksum::crc32, bytes), bytes.size());
      }
    }
  });
}

}  // namespace

FileList read_file_list(const Location& folder) {
  const Location place = folder / kFileList;
  const std::shared_ptr<Input> file = place.open_if_there();
  if (!file) return {};
  const std::string text = file->read_text(0, file->size());
  FileList files;
  bool is_known = false;
  try {
    const Json list = parse_json(text);
    is_known = list.at("version") == kFileListVersion;
    for (const auto& [name, facts] :
         is_known ? list.at("files").get<Json::object_t>() : Json::object_t()) {
      require_inside_directory(name);
      files[name].bytes = facts.at("bytes").get<std::uint64_t>();
      if (facts.contains("crc32")) facts.at("crc32").get_to(files[name].crcs.emplace());
    }
  } catch (const std::exception&) {
    refuse_listed(place, "is damaged: it is no list of files inside its folder");
  }
  if (!is_known) refuse_listed(place, "is from another version of optstate", Code::wrong_version);
  return files;
}

const SetLayout kListedSet{.index = kFileList, .parts_in = listed_names};

std::string file_list_of(const Location& folder, const NameSet& names,
                         const NameSet& self_checked) {
  FileList files;
  for (const std::string& name : names) {
    if (!is_utf8(name)) fail(Code::unsupported, "the name ", escaped(name), " is not UTF-8");
    files[name].bytes = folder.open_part(name)->size();
    if (!self_checked.contains(name)) files[name].crcs.emplace();
  }
  compute_crcs(folder, files);
  Json listed = Json::object();
  for (const auto& [name, facts] : files) {
    listed[name]["bytes"] = facts.bytes;
    if (facts.crcs) listed[name]["crc32"] = *facts.crcs;
  }
  return Json{{"version", kFileListVersion}, {"files", std::move(listed)}}.dump() + "\n";
}

void require_intact_folder(const Location& folder, const NameSet& unneeded) {
  if (!folder.is_directory()) return;
  FileSet(folder, kListedSet).finish_moving();
  FileList saved = read_file_list(folder);
  for (const std::string& name : unneeded) saved.erase(name);
  for (const auto& [name, facts] : saved) {
    const std::optional<std::uint64_t> bytes = (folder / name).file_size();
    if (!bytes) refuse_listed(folder / name, "was saved, but is missing");
    if (*bytes != facts.bytes)
      refuse_listed(folder / name,
                    c10::str("is damaged: it has ", *bytes, " bytes, not ", facts.bytes));
  }
  FileList found = saved;
  naming_action("cannot check " + folder.text(), [&] { compute_crcs(folder, found); });
  for (const auto& [name, facts] : saved) {
    if (found.at(name).crcs != facts.crcs)
      refuse_listed(folder / name, "is damaged: its CRC differs");
  }
}

}  // namespace optstate::detail
