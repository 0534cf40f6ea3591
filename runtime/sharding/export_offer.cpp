#include "sharding/export_offer.hpp"

#include "formats/safetensors/layout.hpp"
#include "state/failure.hpp"

namespace optstate::detail {
namespace {

// Narrower ones are quantized, and mean nothing without their scales.
bool is_ordinary_float(at::ScalarType dtype) {
  return c10::isFloatingType(dtype) && c10::elementSize(dtype) > 1;
}

// A name that from_pretrained() would not tie again must have a copy of its own.
std::vector<std::string> names_to_write(std::vector<std::string> names,
                                        const ExportSettings& settings) {
  const std::string first = names.front();
  std::erase_if(names, [&](const std::string& name) {
    return !settings.tied_on_loading || std::ranges::count(*settings.tied_on_loading, name) > 0;
  });
  return names.empty() ? std::vector{first} : names;
}

TensorInfo exportable(const Value& tensor) {
  const std::optional<TensorInfo> info = info_of(tensor);
  if (!info || info->sparse)
    fail(Code::unsupported, "is ", to_string(tensor), ", and only dense tensors can be exported");
  if (tensor.is<at::Tensor>()) require_plain(tensor.as<at::Tensor>());
  if (code_of_dtype(info->dtype).empty())
    fail(Code::unsupported, "has the dtype ", dtype_name(info->dtype), ", which safetensors lacks");
  return *info;
}

void add_weight(const std::string& name, const HeldWeight& weight, const ExportSettings& settings,
                OwnWeights& out) {
  if (!is_utf8(name) || name == kMetadataKey)
    fail(Code::unsupported, "is a name that safetensors cannot hold");
  const TensorInfo info = exportable(weight.tensor);
  const Box box = weight.about.box.value_or(Box::whole(info.shape));
  const bool is_cast = settings.dtype && is_ordinary_float(info.dtype);
  Numbers place(box.offsets.begin(), box.offsets.end());
  place.insert(place.end(), box.sizes.begin(), box.sizes.end());
  out.offer.parts.push_back(
      {name, static_cast<std::int64_t>(is_cast ? *settings.dtype : info.dtype),
       (weight.about.box ? at::IntArrayRef(weight.about.shape) : info.shape).vec(),
       std::move(place), weight.is_buffer && !weight.about.box});
  out.tensors.push_back(weight.tensor);
}

}  // namespace

OwnWeights own_weights(const Location& directory, const std::vector<HeldWeight>& held,
                       const ExportSettings& settings) {
  if (settings.dtype && !is_ordinary_float(*settings.dtype))
    fail(Code::usage, "dtype is ", dtype_name(*settings.dtype),
         ", expected float16, bfloat16, float32 or float64");
  if (settings.max_shard_size == 0) fail(Code::usage, "max_shard_size must be positive");
  OwnWeights out;
  // Only the last part of the path, since machines may mount the file system in different places.
  out.offer.directory = (directory.path() / "").lexically_normal().parent_path().filename();
  Problems problems;
  for (const HeldWeight& weight : held) {
    for (const std::string& name : names_to_write(weight.about.global_names, settings)) {
      try {
        add_weight(name, weight, settings, out);
      } catch (const Error& error) {
        problems.emplace_back(error.problems().front()).path = {name};
      }
    }
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  return out;
}

}  // namespace optstate::detail
