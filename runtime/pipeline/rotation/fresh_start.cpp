#include "pipeline/rotation/fresh_start.hpp"

#include <algorithm>
#include <charconv>
#include <iomanip>

#include "formats/registry.hpp"
#include "pipeline/rotation/step_names.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

constexpr const char* kDigits = "0123456789";

[[noreturn]] void refuse(const std::string& sign, const std::string& cure) {
  throw Error("", {{.code = Code::missing, .message = sign}}, cure);
}

// The last number in a name that starts a word, as in model_300.pt and unlike in resnet50.pt.
std::optional<std::int64_t> number_in(const std::string& name, bool may_end_a_word) {
  const std::size_t last = name.find_last_of(kDigits);
  if (last == std::string::npos) return std::nullopt;
  const std::size_t first = name.find_last_not_of(kDigits, last) + 1;
  if (first > 0 && std::isalpha(static_cast<unsigned char>(name[first - 1])) != 0 &&
      !may_end_a_word)
    return std::nullopt;
  std::int64_t number = 0;
  std::from_chars(&name[first], &name[last] + 1, number);
  return number;
}

// A file that has a number in its name may do without an optimizer, but one tensor is only data.
bool holds_a_run(const Location& file, bool is_numbered) {
  bool found = false;
  quietly([&] {
    for (const auto& [name, entry] : open_checkpoint(file).document) {
      const Value* const value = std::get_if<Value>(&entry);
      found = found || value == nullptr || (is_numbered && value->is<Map>());
    }
  });
  return found;
}

// With their steps, as far as the names tell. Pretrained weights and data are no sign of a run.
std::vector<std::pair<std::int64_t, std::string>> foreign_checkpoints(const Location& directory) {
  constexpr std::array kWords = {"step", "epoch", "iter",   "checkpoint",
                                 "ckpt", "last",  "latest", "snapshot"};
  std::vector<std::pair<std::int64_t, std::string>> found;
  int may_open = 8;
  for (const std::string& name : directory.list()) {
    if (generation_named(name) || name.starts_with('.') || name.find("-of-") != std::string::npos)
      continue;
    const bool has_word = std::ranges::any_of(
        kWords, [&](const char* word) { return name.find(word) != std::string::npos; });
    const std::optional<std::int64_t> step = number_in(name, has_word);
    const bool is_sign =
        format_for(name) && !name.ends_with(".bin")
            ? has_word || (may_open-- > 0 ? holds_a_run(directory / name, step.has_value())
                                          : step && !found.empty())
            : has_word && step && (directory / name).is_directory();
    if (is_sign) found.emplace_back(step.value_or(0), name);
  }
  std::ranges::sort(found);
  return found;
}

}  // namespace

void require_no_earlier_run(const Keeper& keeper, const Listing& listed, Language language) {
  const Location& directory = keeper.files.directory();
  if (!keeper.files.is_writer() && !directory.is_directory())
    fail(Code::io, "there is no such directory");
  const Accounts record = keeper.record();
  const auto was_saved = [&](const Generation& each) {
    return !record.contains(each) || record.at(each).is_saved;
  };
  for (const Generation& each : listed.without_manifest) {
    if (was_saved(each))
      refuse(name_of(each) + " has shards, but no manifest",
             c10::str("put its manifest back, or call remove(", each.step, ") to start afresh"));
  }
  for (auto each = listed.set_aside.rbegin(); each != listed.set_aside.rend(); ++each) {
    if (was_saved(*each))
      refuse("all of its checkpoints are set aside",
             c10::str("resume with a step, such as ", each->step, ", or use another directory"));
  }
  for (auto each = record.rbegin(); each != record.rend(); ++each) {
    if (each->second.is_saved)
      refuse(name_of(each->first) + " was saved here, and is gone",
             c10::str("put it back, or delete the file ", kRecordName, " to start afresh"));
  }
  const auto foreign = foreign_checkpoints(directory);
  if (foreign.empty()) return;
  const auto& [step, name] = foreign.back();
  const char* const end = language == Language::cpp ? ";" : "";
  refuse(c10::str("it holds ", counted(foreign.size(), "checkpoint"),
                  " that no CheckpointDirectory saved, such as ", name),
         c10::str("to start afresh, use another directory; to carry that run over, do this once "
                  "(for bare weights, load_entry):\n "
                  " checkpoint.load(",
                  std::quoted((directory / name).text()), ")", end, "\n  directory.save(", step,
                  ", checkpoint)", end));
}

}  // namespace optstate::detail
