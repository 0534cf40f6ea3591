// Documents to and from the FlatBuffer of schema/format/manifest.fbs.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "device/health.hpp"
#include "formats/native/payload_plan.hpp"
#include "state/document.hpp"

namespace optstate::detail {

/// Which of a document's values became which parts of its manifest and its payload.
struct Origins {
  /// All of them, in the order that they were encoded in. The others are positions here.
  BulkVector<const Value*> values;
  /// The eight bytes of a number or of a tensor's only element, or a string's characters.
  struct Place {
    std::uint32_t value;
    std::uint32_t from_end;  // Of the manifest.
  };
  std::vector<Place> places;
  std::vector<std::uint32_t> of_extents;
};

/// Null unless it is a string or bytes.
const std::string* characters_of(const Value& value);

/// Gives each tensor its place in `plan`. Throws Error, with paths, for what a file cannot hold.
/// Whatever it reads of a document, an Outline must read too.
std::string encode_manifest(const Document& document, PayloadPlan& plan,
                            Origins* origins = nullptr);

/// All of a file that is known before its tensors are read. It shares those.
struct FilePlan {
  std::string manifest;
  Image payload;
  HealthCheck health;
};
FilePlan plan_file(const Document& document, const WatchedTensors& watched,
                   Origins* origins = nullptr);

/// The one gate for a manifest's contents: after it, every extent can be trusted.
Document decode_manifest(std::span<const std::byte> manifest,
                         const std::shared_ptr<Payload>& payload);

}  // namespace optstate::detail
