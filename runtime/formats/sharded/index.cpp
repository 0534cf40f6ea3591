#include "formats/sharded/index.hpp"

#include <algorithm>

#include "optstate/detail/convert.hpp"
#include "state/limits.hpp"
#include "state/packed.hpp"
#include "state/tensor_info.hpp"
#include "state/varint.hpp"
#include "state/walk.hpp"
#include "storage/posix/file.hpp"

namespace optstate::detail {
namespace {

constexpr std::int64_t kIndexVersion = 2;
constexpr std::array<std::string_view, 5> kSplitNames = {"params", "tensors", "value", "optimizer",
                                                         "leaves"};

List list_of(const std::vector<std::string>& names) { return List(names.begin(), names.end()); }

std::vector<std::string> names_in(const Value& list) {
  std::vector<std::string> names;
  for (const Value& name : list.as<List>()) names.push_back(name.as<std::string>());
  return names;
}

void require_in_index(bool condition, const char* what) {
  if (!condition) fail(Code::bad_format, "the index of shards is malformed: ", what);
}

const Map& root_of_index(const Document& document) {
  const Value* const root =
      document.contains(kIndexEntry) ? std::get_if<Value>(&document.at(kIndexEntry)) : nullptr;
  require_in_index(root != nullptr, "it is absent");
  const Value& version = root->as<Map>().at("version");
  if (version != 1 && version != kIndexVersion) {
    fail(Code::wrong_version, "its index of shards has version ", version,
         ", and this program reads up to version ", kIndexVersion);
  }
  return root->as<Map>();
}

std::vector<std::int64_t> summed_rows(std::string_view differences, std::size_t width) {
  std::vector<std::int64_t> numbers;
  numbers.reserve(differences.size());
  while (!differences.empty()) {
    const auto above =
        numbers.size() < width ? 0 : static_cast<std::uint64_t>(numbers[numbers.size() - width]);
    numbers.push_back(
        static_cast<std::int64_t>(above + static_cast<std::uint64_t>(take_varint(differences))));
  }
  return numbers;
}

Item decode_partition(const Map& saved, std::size_t rank_count, bool is_version_1) {
  Item item;
  if (const auto* sizes = saved.at("shape").get_if<List>()) {
    item.shape.emplace();
    for (const Value& size : *sizes) item.shape->push_back(size.as<std::int64_t>());
    checked_byte_span(at::kByte, *item.shape, row_major_strides(*item.shape));
  }
  const std::size_t dims = item.shape ? item.shape->size() : 0;
  const std::vector<std::int64_t> numbers =
      is_version_1 ? unpacked(saved.at("parts"))
                   : summed_rows(saved.at("parts").as<Bytes>().data, 1 + (2 * dims));
  require_in_index(!numbers.empty() && numbers.size() % (1 + (2 * dims)) == 0,
                   "a part is cut short");
  std::vector<SavedPart> parts;
  std::vector<Box> boxes;
  for (at::IntArrayRef rest(numbers); !rest.empty(); rest = rest.slice(1 + (2 * dims))) {
    const Box box{c10::DimVector(rest.slice(1, dims)), c10::DimVector(rest.slice(1 + dims, dims))};
    require_in_index(rest[0] >= 0 && std::cmp_less(rest[0], rank_count), "a rank does not exist");
    require_in_index(!item.shape || lies_in(box, *item.shape), "a shard lies outside its tensor");
    parts.push_back({static_cast<int>(rest[0]), box});
    if (item.shape) boxes.push_back(box);
  }
  if (const auto fault = item.shape ? tiling_fault(*item.shape, boxes) : std::nullopt)
    fail(Code::bad_format, "a tensor's shards have ", *fault);
  item.parts = std::make_shared<const std::vector<SavedPart>>(std::move(parts));
  return item;
}

PerRanks decode_per(const Map& saved, std::size_t rank_count) {
  const PerRanks per{to_integer(saved.at("size"), 1, kMaxRanks), unpacked(saved.at("places"))};
  const auto exists = [&](std::int64_t place) { return place >= -1 && place < per.size; };
  require_in_index(per.places.size() == rank_count && std::ranges::all_of(per.places, exists),
                   "a rank has no place in an entry's mesh");
  return per;
}

Mesh decode_mesh(const List& saved) {
  Mesh mesh;
  for (const Value& value : saved) {
    const Map& dim = value.as<Map>();
    mesh.push_back({dim.at("name").as<std::string>(), dim.at("size").as<std::int64_t>(),
                    dim.at("stride").as<std::int64_t>()});
  }
  return mesh;
}

IndexEntry decode_entry(const Map& saved, const std::vector<Item>& partitions,
                        std::size_t rank_count) {
  const auto decode_item = [&](const Map& fields) {
    Item item = partitions[to_integer(fields.at("partition"), 0, std::ssize(partitions) - 1)];
    item.aliases = names_in(fields.at("aliases"));
    return item;
  };
  IndexEntry entry{.split = static_cast<Split>(to_choice(saved.at("split"), kSplitNames)),
                   .outline = {.kind = saved.at("kind").as<std::string>(),
                               .version = saved.at("version").as<std::int64_t>(),
                               .has_membership = saved.at("has_membership").as<bool>()}};
  for (const auto& [name, item] : saved.at("items").as<Map>())
    entry.items.insert(key_text(name), decode_item(item.as<Map>()));
  for (const Value& group : saved.at("groups").as<List>()) {
    entry.outline.groups.push_back(
        {names_in(group.as<Map>().at("params")), group.as<Map>().at("options").as<Map>()});
    for (const std::string& name : entry.outline.groups.back().params)
      require_in_index(entry.items.contains(name), "a group's member does not exist");
  }
  if (const auto* rest = saved.at("rest").get_if<Map>()) entry.rest = decode_item(*rest);
  require_in_index(entry.rest ? !entry.rest->shape : entry.split <= Split::by_tensor,
                   "an entry has no whole value");
  if (const Value* per = saved.find("per")) entry.per = decode_per(per->as<Map>(), rank_count);
  return entry;
}

}  // namespace

void PartList::add(std::int64_t rank, std::span<const std::int64_t> place) {
  last.resize(1 + place.size());
  append_varint(bytes, rank - std::exchange(last[0], rank));
  for (std::size_t i = 0; i < place.size(); ++i)
    append_varint(bytes, place[i] - std::exchange(last[i + 1], place[i]));
}

Value IndexWriter::add_item(const std::vector<std::string>& aliases,
                            const std::optional<c10::DimVector>& shape, std::string parts) {
  const std::string signature = (shape ? shape_text(*shape) : "") + ":" + parts;
  if (known_.insert(signature, partitions_.size())) {
    partitions_.push_back(
        Map{{"shape", shape ? Value(List(shape->begin(), shape->end())) : Value()},
            {"parts", Bytes{std::move(parts)}}});
  }
  return Map{{"aliases", list_of(aliases)}, {"partition", known_.at(signature)}};
}

void IndexWriter::add_entry(const std::string& name, Split split, const StateDict& outline,
                            Map items, Value rest, const std::optional<PerRanks>& per) {
  List groups;
  for (const ParamGroup& group : outline.groups)
    groups.push_back(Map{{"params", list_of(group.params)}, {"options", group.options}});
  Map entry{{"split", choice_name(static_cast<std::size_t>(split), kSplitNames)},
            {"kind", outline.kind},
            {"version", outline.version},
            {"has_membership", outline.has_membership}};
  entry.insert("groups", std::move(groups));
  entry.insert("items", std::move(items));
  entry.insert("rest", std::move(rest));
  if (per) entry.insert("per", Map{{"size", per->size}, {"places", packed(per->places)}});
  entries_.insert(name, std::move(entry));
}

Document IndexWriter::finish(const std::string& id, const std::vector<std::int64_t>& checksums) && {
  Map root{{"version", kIndexVersion}, {"id", id}, {"checksums", packed(checksums)}};
  root.insert("partitions", std::move(partitions_));
  root.insert("entries", std::move(entries_));
  List dims;
  for (const MeshDim& dim : mesh)
    dims.push_back(Map{{"name", dim.name}, {"size", dim.size}, {"stride", dim.stride}});
  root.insert("mesh", std::move(dims));
  Document document;
  document.insert(kIndexEntry, std::move(root));
  return document;
}

std::string id_of_document(const Document& document) {
  return root_of_index(document).at("id").as<std::string>();
}

int rank_count_of_document(const Document& document) {
  return static_cast<int>(unpacked(root_of_index(document).at("checksums")).size());
}

Index index_of_document(const Document& document) {
  const Map& saved = root_of_index(document);
  Index index{.id = saved.at("id").as<std::string>(), .checksums = unpacked(saved.at("checksums"))};
  require_in_index(is_random_suffix(index.id), "its id is no part of a file's name");
  if (std::ssize(index.checksums) > kMaxRanks)
    fail(Code::limit, "it has more than ", kMaxRanks, " ranks");
  std::vector<Item> partitions;
  for (const Value& partition : saved.at("partitions").as<List>())
    partitions.push_back(
        decode_partition(partition.as<Map>(), index.checksums.size(), saved.at("version") == 1));
  for (const auto& [name, entry] : saved.at("entries").as<Map>())
    index.entries.insert(key_text(name),
                         decode_entry(entry.as<Map>(), partitions, index.checksums.size()));
  if (const Value* mesh = saved.find("mesh")) index.mesh = decode_mesh(mesh->as<List>());
  return index;
}

}  // namespace optstate::detail
