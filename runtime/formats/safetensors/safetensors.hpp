// safetensors files. Ours keep all that is not a plain tensor in the metadata key "optstate".
#pragma once

#include <memory>

#include "state/document.hpp"
#include "storage/location.hpp"
#include "storage/workers.hpp"

namespace optstate::detail {

Document read_safetensors(const std::shared_ptr<Input>& file);
void write_safetensors(const Location& target, const Document& document, const WorkOptions& work);

struct PlainTensor {
  std::string name;
  at::ScalarType dtype;
  std::vector<std::int64_t> shape;
  /// Tensors, in memory or stored, whose elements follow each other. They are cast to `dtype`.
  std::vector<Value> bands;
};

/// As other programs write them, with nothing of ours but the checksums.
void write_plain_safetensors(const Location& target, std::vector<PlainTensor> tensors,
                             const WorkOptions& work);

}  // namespace optstate::detail
