#include "sharding/fingerprint.hpp"

#include "device/chunk_hashes.hpp"
#include "formats/native/manifest.hpp"
#include "state/packed.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

std::int64_t hash_of_manifest(const Document& document) {
  PayloadPlan no_tensors;
  const std::string bytes = encode_manifest(document, no_tensors);
  return static_cast<std::int64_t>(checksum_of(Checksum::xxh3, std::as_bytes(std::span(bytes))));
}

}  // namespace

std::vector<std::int64_t> fingerprints(std::vector<Entry> entries, int max_threads) {
  std::vector<at::Tensor> tensors;
  std::vector<std::size_t> ends;  // Of each entry's tensors.
  const auto add = [&](const Value& tensor) { tensors.push_back(tensor.as<at::Tensor>()); };
  for (Entry& entry : entries) {
    replace_tensors(entry, [&](const Value& tensor) {
      require_plain(tensor.as<at::Tensor>());
      if (info_of(tensor)->sparse) {
        add(sparse_parts(tensor).indices);
        add(sparse_parts(tensor).values);
      } else {
        add(tensor);
      }
      return dtype_name(info_of(tensor)->dtype) + shape_text(info_of(tensor)->shape);
    });
    ends.push_back(tensors.size());
  }
  const auto by_tensor = chunk_hashes(tensors, max_threads);
  std::vector<std::int64_t> hashes;
  for (std::size_t i = 0, begin = 0; i < entries.size(); begin = ends[i++]) {
    std::vector<std::int64_t> chunks;
    for (std::size_t each = begin; each < ends[i]; ++each)
      chunks.insert(chunks.end(), by_tensor[each].begin(), by_tensor[each].end());
    Document document;
    document.insert("entry", std::move(entries[i]));
    document.insert("chunks", packed(std::span(chunks)));
    hashes.push_back(hash_of_manifest(document));
  }
  return hashes;
}

std::int64_t outline_fingerprint(Document document) {
  replace_tensors(document, [](const Value& tensor) { return to_string(tensor); });
  return hash_of_manifest(document);
}

}  // namespace optstate::detail
