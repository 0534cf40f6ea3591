#include "formats/huggingface/folder_writer.hpp"

#include <charconv>
#include <cmath>
#include <regex>

#include "formats/huggingface/folder.hpp"
#include "formats/safetensors/json_structure.hpp"
#include "state/interruption.hpp"

namespace optstate::detail {
namespace {

constexpr std::size_t kMostShards = 99'999;

bool is_weights_part(const std::string& name) {
  static const std::regex own(
      R"(model(-(2-)?\d{5}-of-\d{5})?\.safetensors|model-\d{1,9}\.[0-9a-f]{16}\.scratch)");
  return std::regex_match(name, own);
}

// from_pretrained() takes a single file before an index.
NameSet committed_weights(const Location& directory) {
  if ((directory / kSingleWeights).is_taken()) return {kSingleWeights};
  NameSet names;
  if (const std::shared_ptr<Input> index = (directory / kWeightsIndex).open_if_there()) {
    for (const auto& [name, file] : read_weight_map(*index)) names.insert(file);
  }
  return names;
}

std::vector<std::string> shard_names(const char* start, std::size_t count) {
  const auto padded = [](std::size_t n) { return std::to_string(100'000 + n).substr(1); };
  std::vector<std::string> names;
  for (std::size_t i = 1; i <= count; ++i)
    names.push_back(c10::str(start, padded(i), "-of-", padded(count), ".safetensors"));
  return names;
}

// from_pretrained() casts the weights to the dtype that it finds here. The text is edited, since
// Python's JSON may have Infinity.
std::string with_dtype(const std::string& config, std::optional<at::ScalarType> dtype) {
  static const std::regex field(R"re(("(torch_)?dtype"\s{0,9}:\s{0,9}")b?float\d\d")re");
  return dtype ? std::regex_replace(config, field, "$1" + dtype_name(*dtype) + '"') : config;
}

}  // namespace

const SetLayout kWeightsSet{
    .index = kWeightsIndex, .is_part = is_weights_part, .parts_in = committed_weights};

std::string scratch_name(std::int64_t rank, const std::string& id) {
  return c10::str("model-", rank, ".", id, ".scratch");
}

std::uint64_t parse_shard_size(const std::string& text) {
  static const std::regex size(R"( {0,9}(\d{1,18}(\.\d{1,9})?) ?(([KMGT])(I?))?B? {0,9})");
  std::string upper = text;
  std::ranges::transform(upper, upper.begin(), [](unsigned char c) { return std::toupper(c); });
  std::smatch parts;
  if (!std::regex_match(upper, parts, size))
    fail(Code::usage, "the shard size is '", text, "', expected bytes or a size such as 5GB");
  const std::size_t power = parts[4].matched ? std::string_view(" KMGT").find(parts.str(4)) : 0;
  double bytes = 0;
  const std::string number = parts.str(1);
  std::from_chars(number.data(), number.data() + number.size(), bytes);
  return static_cast<std::uint64_t>(
      std::min(bytes * std::pow(parts.str(5).empty() ? 1000 : 1024, power), 1e18));
}

std::vector<std::string> WeightsFolder::begin(std::size_t count) {
  if (count > kMostShards)
    fail(Code::limit, "it would have more than ", kMostShards, " shards; raise max_shard_size");
  files_.begin();
  quietly([&] { old_ = committed_weights(directory_); });
  if (count == 1) return {kSingleWeights};
  const std::vector<std::string> usual = shard_names("model-", count);
  const std::vector<std::string> second = shard_names("model-2-", count);
  const std::vector<std::string> listed = directory_.list();
  const auto is_listed = [&](const auto& name) { return std::ranges::binary_search(listed, name); };
  const auto is_old = [&](const std::string& name) { return old_.contains(name); };
  return std::ranges::any_of(usual, is_listed) && std::ranges::none_of(second, is_old) ? second
                                                                                       : usual;
}

void WeightsFolder::commit_shards(const Dict<std::string>& files, std::uint64_t tensor_bytes) {
  const Uninterruptible briefly;
  Json index = {{"metadata", {{"total_size", tensor_bytes}}}};
  NameSet shards;
  for (const auto& [name, file] : files) {
    index["weight_map"][name] = file;
    if (shards.insert(file).second && !(directory_ / file).is_taken())
      fail(Code::io, "rank 0 cannot see ", file, "; all ranks must export to a folder they share");
  }
  commit(shards, [&] {
    directory_.part(kWeightsIndex).replace(index.dump(2) + "\n");
    if (!(directory_ / kSingleWeights).is_taken()) return;
    (directory_ / kSingleWeights).remove();
    directory_.sync_directory();
  });
}

void WeightsFolder::commit_single(const std::function<void()>& write) {
  commit({kSingleWeights}, [&] {
    write();
    quietly([&] { (directory_ / kWeightsIndex).remove(); });
  });
}

// The first weights must not appear without a config, and old ones keep theirs while they last.
void WeightsFolder::commit(const NameSet& parts, const std::function<void()>& atomic_step) {
  const std::string config = with_dtype(settings_.config, settings_.dtype);
  for (const auto& [name, text] :
       {std::pair(kModelConfig, config), {kGenerationConfig, settings_.generation_config}}) {
    if (!text.empty() && !(directory_ / name).file_size()) directory_.part(name).replace(text);
  }
  files_.commit(parts, atomic_step);
  const Uninterruptible briefly;
  for (const std::string& name : old_) {
    if (!parts.contains(name) && name.ends_with(".safetensors") && name.starts_with("model") &&
        name.find('/') == std::string::npos)
      quietly([&] { (directory_ / name).remove(); });
  }
  if (config.empty()) return;
  const std::shared_ptr<Input> found = directory_.open_part(kModelConfig);
  if (found->size() != config.size() || found->read_text(0, config.size()) != config)
    directory_.part(kModelConfig).replace(config);
}

}  // namespace optstate::detail
