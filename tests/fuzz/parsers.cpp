#include "fuzz/parsers.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <torch/optim/adamw.h>

#include <cstring>
#include <fstream>
#include <optstate/optstate.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "device/transfer.hpp"
#include "expression/expression.hpp"
#include "formats/dcp/dcp.hpp"
#include "formats/huggingface/folder.hpp"
#include "formats/layouts/python_layout.hpp"
#include "formats/layouts/select.hpp"
#include "formats/native/native.hpp"
#include "formats/registry.hpp"
#include "formats/sharded/sharded_files.hpp"
#include "formats/torch/torch_files.hpp"
#include "formats/torch/zip.hpp"
#include "fuzz/samples.hpp"
#include "schema/cases.hpp"
#include "schema/embedded.hpp"
#include "schema/interpreter.hpp"
#include "schema/validate.hpp"
#include "sharding/merge.hpp"
#include "state/walk.hpp"
#include "storage/chunk_codec.hpp"
#include "storage/posix/directory.hpp"

namespace optstate::fuzz {
namespace {

namespace fs = std::filesystem;
using namespace detail;  // NOLINT(google-build-using-namespace)
using Seeds = std::vector<std::string>;

const fs::path& workspace() {
  static const struct Folder {
    Folder() { fs::create_directory(path); }
    ~Folder() { fs::remove_all(path); }
    fs::path path = fs::temp_directory_path() / ("optstate-fuzz-" + random_suffix());
  } folder;
  return folder.path;
}

fs::path put_file(const fs::path& name, const std::string& bytes) {
  fs::remove(workspace() / name);
  std::ofstream(workspace() / name, std::ios::binary) << bytes;
  return workspace() / name;
}

std::string all_of(const File& file) { return file.read_text(0, file.size()); }

Seeds files_of(Format format) {
  Seeds seeds;
  for (const Document& document : sample_documents()) {
    writer_for(format, workspace() / "seed", document)({});
    seeds.push_back(all_of(*File::open(workspace() / "seed")));
  }
  return seeds;
}

bool accepted(const std::function<void()>& action) {
  try {
    naming_action("", action);
    return true;
  } catch (const Error&) {
    return false;
  }
}

struct Live {
  NamedTensors params = {{"w", at::zeros({4, 3}).requires_grad_()},
                         {"b", at::zeros({4}).requires_grad_()}};
  Keyed optimizer = make_keyed<torch::optim::AdamW>(params, torch::optim::AdamWOptions());
};

// Does with a file all that a load and the command line would.
bool use_file(const fs::path& path) {
  Document document;
  Problems apart;
  if (!accepted([&] {
        const Opened opened = open_checkpoint(path);
        document =
            opened.format == Format::sharded ? merge_sharded(opened, apart) : opened.document;
      }))
    return false;
  accepted([&] {
    Live live;
    load(path, live.optimizer,
         {.allow_missing = true, .allow_casts = true, .by_position = true, .max_threads = 1});
  });
  accepted([&] { format_tree(state_dict_of(take_optimizer(document, nullptr))); });
  accepted([&] { pickle_of(root_of(document)); });
  std::int64_t budget = 1 << 16;  // A valid file may describe far more.
  return accepted([&] {
    visit_tensors(document, [&](const Trail&, const Value& tensor) {
      const std::int64_t numel = info_of(tensor)->numel();
      if (numel > budget) return;
      budget -= numel;
      fetch_now(tensor, /*verify=*/true, 1);
    });
  });
}

// So that a mutation gets past the checksums, to the decoder.
std::string repaired(std::string bytes) {
  Header header;
  if (bytes.size() < sizeof header) return bytes;
  std::memcpy(&header, bytes.data(), sizeof header);
  if (header.manifest_size > bytes.size() || header.chunk_count > bytes.size() ||
      header.payload_size > (1U << 20U))
    return bytes;
  bytes.resize(header.payload_offset() + header.payload_size);
  const auto hash = [&](std::uint64_t offset, std::uint64_t size) {
    return checksum_of(Checksum::xxh3, std::as_bytes(std::span(bytes)).subspan(offset, size));
  };
  for (std::uint64_t i = 0, at = header.payload_offset(); i < header.chunk_count; ++i) {
    char* const entry = &bytes[header.chunk_table_offset() + (i * sizeof(Header::Chunk))];
    Header::Chunk chunk{};
    std::memcpy(&chunk, entry, sizeof chunk);
    if (chunk.stored_size() > bytes.size() - at) break;
    if (chunk.packed_size == 0) chunk.checksum = hash(at, chunk.size);
    at += chunk.stored_size();
    std::memcpy(entry, &chunk, sizeof chunk);
  }
  header.checksum =
      hash(Header::kChecksummedFrom, header.payload_offset() - Header::kChecksummedFrom);
  std::memcpy(bytes.data(), &header, sizeof header);
  return bytes;
}

// Without the zeros and the payload after the chunk table, which repaired() puts back.
Seeds fronts_of(Seeds files) {
  for (std::string& bytes : files) {
    Header header;
    std::memcpy(&header, bytes.data(), sizeof header);
    bytes.resize(header.chunk_table_offset() + (header.chunk_count * sizeof(Header::Chunk)));
  }
  return files;
}

// A chunk for each width of float, and one that does not shrink.
const std::string& compressed_file() {
  static const std::string bytes = [] {
    Map tree{{"small", at::zeros({4})}};
    for (const at::ScalarType dtype : {at::kInt, at::kBFloat16, at::kFloat, at::kDouble})
      tree.insert(c10::toString(dtype), at::arange(8192).remainder(200).to(dtype));
    write(workspace() / "seed", tree, {.compress = true});
    return all_of(*File::open(workspace() / "seed"));
  }();
  return bytes;
}

// The bytes stand for that file's front, whose table may then lie about its chunks.
bool run_compressed_front(std::string bytes) {
  bytes.resize(kBlockBytes);
  return use_file(put_file("file", repaired(bytes + compressed_file().substr(kBlockBytes))));
}

// A byte for the blocks that a chunk claims, its head, and its frame. Zeros stand for the rest.
bool run_chunk(const std::string& bytes) {
  PackedHead head{};
  if (bytes.size() <= sizeof head) return false;
  std::memcpy(&head, &bytes[1], sizeof head);
  std::vector<std::byte> chunk((static_cast<std::uint8_t>(bytes[0]) + 1) * kBlockBytes);
  std::string stored = bytes.substr(1);
  stored.insert(sizeof head, chunk.size() - (chunk.size() / std::max(head.width, 1U)), '\0');
  stored.resize(round_up(stored.size(), kBlockBytes));
  const auto view = std::as_bytes(std::span(stored));
  head.checksum = checksum_of(Checksum::xxh3, view.subspan(sizeof head.checksum));
  std::memcpy(stored.data(), &head, sizeof head);
  return Unpacker().unpack(view, chunk) == Unpacked::whole;
}

Seeds chunks() {
  std::vector<std::byte> chunk(16 * kBlockBytes);
  for (std::size_t i = 0; i < chunk.size(); ++i) chunk[i] = static_cast<std::byte>(i * i % 23);
  Seeds seeds;
  Packer packer;
  for (const unsigned width : {1, 2, 4, 8}) {
    packer.pack(chunk, width);
    const auto* const stored = reinterpret_cast<const char*>(packer.result().data());
    PackedHead head{};
    std::memcpy(&head, stored, sizeof head);
    const char* const frame = stored + sizeof head + chunk.size() - (chunk.size() / width);
    seeds.push_back("\x0f" + std::string(stored, sizeof head) +
                    std::string(frame, head.frame_size));
  }
  return seeds;
}

// Rank files that the manifest's seed names, in every process.
const std::string& sharded_manifest() {
  static const std::string bytes = [] {
    const fs::path folder = workspace() / "shards";
    Ranks ranks({}, 0, 1);
    NamedTensors params;
    for (const std::int64_t row : {0, 2}) {
      params.items.emplace_back(c10::str("w", row), at::zeros({2, 3}).requires_grad_());
      ranks.declare(params.items.back().second, {{4, 3}, {row, 0}, "w"});
    }
    params.items.emplace_back("b", at::zeros({4}).requires_grad_());
    Keyed optimizer = make_keyed<torch::optim::AdamW>(params, torch::optim::AdamWOptions());
    optimizer.init_state();
    std::int64_t step = 3;
    Checkpoint().add("optimizer", optimizer).add("step", step).save(folder, {.ranks = &ranks});
    Document manifest = read_shard_manifest(folder);
    const std::string id(16, '0');
    fs::rename(folder / rank_file_name(0, id_of_document(manifest)),
               folder / rank_file_name(0, id));
    std::get<Value>(manifest.at(kIndexEntry)).as<Map>().at("id") = id;
    write_shard_manifest(folder, manifest);
    return all_of(*File::open(folder / kShardManifest));
  }();
  return bytes;
}

const std::string& dcp_metadata() {
  static const std::string bytes = [] {
    write_dcp(workspace() / "dcp", sample_documents().at(1), {});
    return all_of(*File::open(workspace() / "dcp" / kDcpMetadata));
  }();
  return bytes;
}

const std::string& weights_index() {
  static const std::string bytes = [] {
    export_model(workspace() / "weights", {{"w", at::zeros({4, 3})}, {"b", at::zeros({4})}},
                 {.max_shard_size = 16});
    return all_of(*File::open(workspace() / "weights" / kWeightsIndex));
  }();
  return bytes;
}

bool run_pickle(const std::string& bytes) {
  std::vector<std::pair<std::string, Extent>> entries = {{"a/data.pkl", extent_of_bytes(bytes)}};
  for (int i = 0; i < 12; ++i)
    entries.emplace_back(c10::str("a/data/", i), extent_of_bytes(std::string(64, '\0')));
  ZipImage image;
  image.add_zip(std::move(entries));
  image.replace(workspace() / "file", {.max_threads = 1});
  return use_file(workspace() / "file");
}

Seeds pickles() {
  Seeds seeds;
  for (const Document& document : sample_documents()) seeds.push_back(pickle_of(root_of(document)));
  // Protocol 4, with a memo, a set and a shared list.
  seeds.emplace_back(
      "\x80\x04]\x94(]\x94K\x01"
      "ah\x01\x8f\x94(K\x02\x90\x8c\x01x\x94h\x03\x86"
      "e.");
  return seeds;
}

// CRCs of zero mean that there are none, which lets a mutation reach what they would cover.
Seeds zips() {
  Seeds seeds = files_of(format_for(".", FileFormat::torch).value());
  for (std::string bytes : Seeds(seeds)) {
    for (std::size_t at = bytes.find("PK\x01\x02"); at != std::string::npos;
         at = bytes.find("PK\x01\x02", at + 1))
      bytes.replace(at + 16, 4, 4, '\0');
    seeds.push_back(bytes);
  }
  // The legacy format is told from a zip by its content, and shares this entry point.
  const std::string none = pickle_of({});
  seeds.push_back(c10::str("\x80\x02", kLegacyMagic, ".", none, pickle_of(Map()),
                           pickle_of(List{1}), pickle_of(List())));
  return seeds;
}

// Without its first tab a header has no checksums, which lets a mutation reach what they cover.
Seeds safetensors_files() {
  Seeds seeds = files_of(format_for(".", FileFormat::safetensors).value());
  for (std::string bytes : Seeds(seeds))
    seeds.push_back(bytes.replace(bytes.find('\t', 8), 1, " "));
  return seeds;
}

Seeds dcp_metadata_files() {
  const std::string& sealed = dcp_metadata();
  return {sealed, sealed.substr(0, sealed.size() - kDcpSeal.size() - sizeof(std::uint32_t))};
}

bool run_expression(const std::string& text) {
  try {
    const SchemaRules& rules = rules_of(*find_schema("adamw"));
    const Rule rule{Interpreter(rules.spec).formula(*rules.spec.group, text, Attribute::init),
                    text};
    const Record options(*rules.spec.group, {{"lr", 0.5}, {"amsgrad", true}});
    const Seen seen(options);
    const std::array<std::int64_t, 2> shape = {4, 3};
    Case in(nullptr, &seen, TensorInfo{at::kFloat, shape});
    accepted([&] { Question{&in, &seen}.value(rule); });
    return expression::same(expression::parse(text), expression::parse(text));
  } catch (const expression::SyntaxError&) {
    return false;
  }
}

Seeds expressions() {
  return {"0 <= lr < 1 and not amsgrad", "[*param.shape[:-1], 1] | [_, 2] | any", "lr is None",
          "ceil(param.numel / 256) // -3 % max(1, len(param.shape), abs(2.5e3))",
          "uint8 if group.lr in [1, 2] or 'a' != 'b' else real(param.dtype)"};
}

// The bytes stand for the schema of each sample optimizer.
bool run_schema(const std::string& bytes) {
  static const std::vector<StateTable> samples = [] {
    Live live;
    live.optimizer.init_state();
    std::vector<StateTable> tables{table_of(live.optimizer.state_dict())};
    for (const Document& document : sample_documents()) {
      for (const auto& entry : document) {
        if (const auto* state = std::get_if<StateTable>(&entry.second)) tables.push_back(*state);
      }
    }
    return tables;
  }();
  return accepted([&] {
    for (StateTable state : samples) {
      state.schema = bytes;
      schema_differences(state, schema_of("adamw"));
      const std::optional<Schema> schema = embedded_schema(state);
      if (schema) validate_table(state, *schema, {});
      accepted([&] { to_python(state); });
    }
  });
}

Seeds schemas() {
  Seeds seeds;
  for (const std::string& kind : schema_kinds()) seeds.push_back(rules_of(schema_of(kind)).encoded);
  return seeds;
}

}  // namespace

const Dict<Parser>& parsers() {
  const auto as_file = [](const std::string& bytes) { return use_file(put_file("file", bytes)); };
  static const Dict<Parser> all = {
      {"manifest",
       {[] { return fronts_of(files_of(Format::native)); },
        [as_file](const std::string& bytes) { return as_file(repaired(bytes)); }}},
      {"shards",
       {[] { return fronts_of({sharded_manifest()}); },
        [](const std::string& bytes) {
          sharded_manifest();
          return use_file(
              put_file(fs::path("shards") / kShardManifest, repaired(bytes)).parent_path());
        }}},
      {"compressed", {[] { return fronts_of({compressed_file()}); }, run_compressed_front}},
      {"chunk", {chunks, run_chunk}},
      {"pickle", {pickles, run_pickle}},
      {"zip", {zips, as_file}},
      {"safetensors", {safetensors_files, as_file}},
      {"dcp",
       {dcp_metadata_files,
        [](const std::string& bytes) {
          dcp_metadata();
          return use_file(put_file(fs::path("dcp") / kDcpMetadata, bytes).parent_path());
        }}},
      {"index",
       {[] { return Seeds{weights_index()}; },
        [](const std::string& bytes) {
          weights_index();
          return use_file(put_file(fs::path("weights") / kWeightsIndex, bytes).parent_path());
        }}},
      {"schema", {schemas, run_schema}},
      {"expression", {expressions, run_expression}}};
  return all;
}

}  // namespace optstate::fuzz
