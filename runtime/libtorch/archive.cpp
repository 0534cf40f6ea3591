// torch::save and torch::load for optstate::Optimizer. The archive holds one optstate file as a
// byte tensor, with positions for names.
#include <ATen/ops/empty.h>
#include <torch/serialize/archive.h>

#include "formats/native/native.hpp"
#include "libtorch/keyed_optimizer.hpp"
#include "optstate/detail/schema_optimizer.hpp"

namespace optstate::detail {
namespace {

// Rules that read a name get the optimizer's own.
Keyed keyed_by_position(const SchemaOptimizer& optimizer, const NameOf& name_of) {
  NamedTensors named;
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& param : group.params())
      named.items.emplace_back(
          name_of(param) ? *name_of(param) : std::to_string(named.items.size()), param);
  }
  Keyed handle = keyed(const_cast<SchemaOptimizer&>(optimizer), {});
  Access::implementation(handle).use_names(named);
  return handle;
}

}  // namespace

void SchemaOptimizer::save(torch::serialize::OutputArchive& archive) const {
  naming_action("cannot save to the archive", [&] {
    auto state = std::get<StateTable>(
        Access::implementation(
            keyed_by_position(*this, std::bind_front(&SchemaOptimizer::find_name, this)))
            .capture({}));
    std::vector<std::string> positions;
    while (positions.size() < state.size()) positions.push_back(std::to_string(positions.size()));
    state.set_names(positions);
    state.has_names = false;
    const NativeImage image({{kRootEntry, std::move(state)}});
    const at::Tensor bytes = at::empty({static_cast<std::int64_t>(image.size())}, at::kByte);
    image.write_into(static_cast<std::byte*>(bytes.data_ptr()), {});
    archive.write(kEmbeddedKey, bytes, /*is_buffer=*/true);
  });
}

void SchemaOptimizer::load(torch::serialize::InputArchive& archive) {
  const auto open = [&] {
    at::Tensor bytes;
    if (!archive.try_read(kEmbeddedKey, bytes, /*is_buffer=*/true)) {
      fail(Code::wrong_optimizer, "it was not written by an optstate::Optimizer");
    }
    return Document{{kRootEntry, Value(Map{{kEmbeddedKey, bytes}})}};
  };
  const Keyed handle = keyed_by_position(*this, std::bind_front(&SchemaOptimizer::find_name, this));
  load_document("cannot load the archive", open, members_of(handle), Selection::lone_optimizer,
                {.by_position = true});
}

}  // namespace optstate::detail
