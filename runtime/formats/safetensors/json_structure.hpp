// A document as JSON, with its tensors by reference. docs/internals/format.md describes the
// notation.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>

#include "state/document.hpp"
#include "state/failure.hpp"

namespace optstate::detail {

using Json = nlohmann::json;

inline constexpr int kStructureVersion = 1;
inline constexpr std::uint64_t kLargestHeader = 100'000'000;  // safetensors' own cap.

/// For a header that is being written.
void require_room_in_header(std::uint64_t size);

/// Given a strided tensor and a name that suits it, returns the name that it is stored under.
using TensorNamer = std::function<std::string(const Value& tensor, const std::string& wanted_name)>;
using TensorFinder =
    std::function<Value(const std::string& name, at::ScalarType dtype, at::IntArrayRef strides)>;

/// As text. Throws Error as soon as that is larger than a header may be.
std::string structure_of(const Document& document, const TensorNamer& name_tensor);
/// Throws Error, or one of nlohmann's exceptions, for a malformed structure.
Document document_of_structure(const Json& structure, const TensorFinder& find_tensor);

/// Throws Error for text that is not JSON, or that nests too deeply.
Json parse_json(std::string_view text, const char* subject = "its header");

}  // namespace optstate::detail
