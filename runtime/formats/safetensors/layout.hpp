// What the reader and the writer of safetensors agree on. docs/internals/format.md describes it.
#pragma once

#include <algorithm>
#include <array>

#include "state/tensor_info.hpp"
#include "storage/payload.hpp"

namespace optstate::detail {

inline constexpr const char* kMetadataKey = "__metadata__";
inline constexpr const char* kStructureKey = "optstate";
inline constexpr const char* kCrcsKey = "optstate_crc32";

/// How our headers start. A program that rewrites the file may carry the metadata over, but not
/// these tabs, so they say that the checksums still apply.
inline constexpr std::string_view kSealedStart = "{\t\"__metadata__\"\t:\t{\"optstate_crc32\":\"";
inline constexpr std::size_t kCrcDigits = 8;

/// The header's own checksum comes first, and covers all that follows it.
inline constexpr std::size_t kSealedFrom = kSealedStart.size() + kCrcDigits;

/// Each run has a checksum, so that a part of a tensor can be verified alone.
inline void add_runs(std::vector<Block>& runs, const Block& tensor) {
  for (std::uint64_t at = tensor.offset; at < tensor.end(); at += kChunkBytes)
    runs.push_back({at, std::min(kChunkBytes, tensor.end() - at)});
}

struct DtypeCode {
  std::string_view code;
  std::string_view dtype;
};

inline constexpr auto kDtypeCodes = std::to_array<DtypeCode>({
    {"BOOL", "bool"},
    {"U8", "uint8"},
    {"U16", "uint16"},
    {"U32", "uint32"},
    {"U64", "uint64"},
    {"I8", "int8"},
    {"I16", "int16"},
    {"I32", "int32"},
    {"I64", "int64"},
    {"F16", "float16"},
    {"BF16", "bfloat16"},
    {"F32", "float32"},
    {"F64", "float64"},
    {"F8_E5M2", "float8_e5m2"},
    {"F8_E4M3", "float8_e4m3fn"},
    {"C64", "complex64"},
    {"F8_E5M2FNUZ", "float8_e5m2fnuz"},
    {"F8_E4M3FNUZ", "float8_e4m3fnuz"},
    {"F8_E8M0", "float8_e8m0fnu"},
    {"F4", "float4_e2m1fn_x2"},
});

/// Its last dimension counts halves of a byte, where PyTorch's counts bytes.
inline constexpr std::string_view kNibbleCode = "F4";

/// Empty if the format has none.
inline std::string_view code_of_dtype(at::ScalarType dtype) {
  const auto* const found = std::ranges::find(kDtypeCodes, dtype_name(dtype), &DtypeCode::dtype);
  return found != kDtypeCodes.end() ? found->code : "";
}

/// What holds a dtype that has no code, in one more dimension: its real parts, or its bytes.
inline at::ScalarType carrier_of(at::ScalarType dtype) {
  return c10::isComplexType(dtype) ? c10::toRealValueType(dtype) : at::kByte;
}

}  // namespace optstate::detail
