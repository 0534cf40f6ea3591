// A model's weights as Hugging Face keeps them: one file, or shards and an index that names them.
#pragma once

#include "state/document.hpp"
#include "storage/file_set.hpp"

namespace optstate::detail {

inline constexpr const char* kSingleWeights = "model.safetensors";
inline constexpr const char* kWeightsIndex = "model.safetensors.index.json";

bool is_weights_folder(const Location& directory);
/// Whether a file that starts so could be an index.
bool starts_as_json(std::string_view start);

/// Each tensor's file, by the tensor's name. Throws Error for a malformed index.
Dict<std::string> read_weight_map(const Input& index);

/// Each gives one dict of tensors, and reads only the files' headers. Of several forms in a folder,
/// the first takes the one that from_pretrained() would.
Document read_weights_folder(const Location& directory);
Document read_indexed_weights(const Location& directory, const Dict<std::string>& files);

}  // namespace optstate::detail
