// Objects that save and load themselves through libtorch's archives, as samplers do. An archive is
// saved as its values, so that its tensors are not copied, and no code from a file is ever run.
#include <torch/serialize/archive.h>

#include "libtorch/ivalues.hpp"
#include "libtorch/samplers.hpp"
#include "optstate/detail/capture.hpp"
#include "optstate/detail/stage.hpp"
#include "pipeline/load/staging.hpp"
#include "state/walk.hpp"

namespace optstate::detail {

using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

// An archive's only public way in or out is a TorchScript file. An explicit instantiation may name
// the private module that holds its contents.
torch::jit::Module& contents_of(OutputArchive& archive);
torch::jit::Module& contents_of(InputArchive& archive);
template <class Archive, torch::jit::Module Archive::* Contents>
struct ArchiveAccess {
  friend torch::jit::Module& contents_of(Archive& archive) { return archive.*Contents; }
};
template struct ArchiveAccess<OutputArchive, &OutputArchive::module_>;
template struct ArchiveAccess<InputArchive, &InputArchive::module_>;

namespace {

// A nested archive is a plain Map, and a dict is an OrderedDict. Its tensors are handles of their
// own, since reading from an archive rebinds the object's.
Map values_in(const torch::jit::Module& archive) {
  Map values;
  for (const auto& [name, attribute] : archive.named_attributes(/*recurse=*/false)) {
    if (attribute.isModule()) {
      values.insert(name, values_in(attribute.toModule()));
      continue;
    }
    Value value = value_of_attribute(attribute, name);
    replace_tensors(value, [](const Value& tensor) { return tensor.as<at::Tensor>().detach(); });
    if (Map* const dict = value.get_if<Map>())
      dict->subclass =
          std::make_shared<const Object>(Object{"collections", "OrderedDict", Object::Form::call});
    values.insert(name, std::move(value));
  }
  return values;
}

c10::TypePtr type_like(const Value& value) {
  if (value.is<bool>()) return c10::BoolType::get();
  if (value.is<std::int64_t>()) return c10::IntType::get();
  if (value.is<double>()) return c10::FloatType::get();
  if (value.is<std::string>()) return c10::StringType::get();
  if (value.is<at::Tensor>()) return c10::TensorType::get();
  if (const auto* list = value.get_if<List>())
    return c10::ListType::create(list->empty() ? c10::TensorType::get() : type_like(list->front()));
  if (const auto* tuple = value.get_if<Tuple>())
    return c10::TupleType::create(c10::fmap(*tuple, type_like));
  if (const auto* dict = value.get_if<Map>()) {
    if (dict->empty()) return c10::DictType::create(c10::StringType::get(), c10::TensorType::get());
    const auto& [key, item] = *dict->begin();
    return c10::DictType::create(type_like(key.is_name() ? Value("") : Value(0)), type_like(item));
  }
  return c10::NoneType::get();
}

// `live` is what the object writes now, and may be null. It says what a file leaves open: the type
// of a container's items, and a tensor's device.
void write_values(const Map& values, const torch::jit::Module* live, OutputArchive& archive) {
  for (const auto& [key, saved] : values) {
    const std::string name = key_text(key);
    const c10::IValue now = live && live->hasattr(name) ? live->attr(name) : c10::IValue();
    if (saved.is<Map>() && !saved.as<Map>().subclass && !now.isGenericDict()) {
      const std::optional<torch::jit::Module> inner =
          now.isModule() ? std::optional(now.toModule()) : std::nullopt;
      OutputArchive nested(archive.compilation_unit());
      write_values(saved.as<Map>(), inner ? &*inner : nullptr, nested);
      archive.write(name, nested);
      continue;
    }
    Value value = saved;
    replace_tensors(value, [](const Value& tensor) { return tensor.as<at::Tensor>().detach(); });
    if (auto* tensor = value.get_if<at::Tensor>();
        tensor && now.isTensor() && now.toTensor().defined()) {
      *tensor = tensor->to(now.toTensor().device());
      if (tensor->is_floating_point()) tensor->set_requires_grad(now.toTensor().requires_grad());
    }
    const bool has_live_type =
        value.is<None>() ? now.isTensor() : now.isList() || now.isGenericDict();
    archive.write(name, attribute_of(value, has_live_type ? now.type() : type_like(value)));
  }
}

}  // namespace

Value capture_archive(const std::function<void(OutputArchive&)>& save) {
  OutputArchive archive;
  save(archive);
  return values_in(contents_of(archive));
}

void stage_archive(const Value& saved, const ArchiveMethods& object, const Stage& here) {
  saved.as<Map>();
  OutputArchive now;
  object.save(now);
  Map before = values_in(contents_of(now));
  require_same_sampler(*object.type, saved.as<Map>(), before, here);
  if (!here.load().wants_data()) return;
  const auto give = [load = object.load, live = contents_of(now)](const Map& values) {
    OutputArchive written;
    write_values(values, &live, written);
    InputArchive archive;
    contents_of(archive) = contents_of(written);
    load(archive);
  };
  const Value given = here.eagerly().value(saved);
  here.on_apply(
      {.apply = [=] { here.attempt([&] { give(given.as<Map>()); }); },
       .undo = [give, before = std::move(before)] { naming_action("", [&] { give(before); }); }});
}

}  // namespace optstate::detail
