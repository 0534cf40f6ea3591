// Operators that compute. They run on the CPU, once their arguments have passed CUDA's checks.
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/sum.h>
#include <torch/library.h>

#include "machine.hpp"

namespace simulated {
namespace {

// CUDA takes one number from the CPU as an input, and an index.
at::Device common_device(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> values) {
  std::optional<at::Device> common;
  const auto see = [&](const c10::IValue& value, bool may_be_number) {
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const at::Tensor& tensor = value.toTensor();
    if (may_be_number && tensor.is_cpu() && tensor.dim() == 0) return;
    TORCH_CHECK(tensor.device() == common.value_or(tensor.device()),
                "Expected all tensors to be on the same device, but ", schema.name(), " got ",
                *common, " and ", tensor.device());
    common = tensor.device();
  };
  for (std::size_t i = 0; i < values.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    see(values[i], argument.alias_info() == nullptr);
    if (!values[i].isList() || argument.name() == "indices") continue;
    for (const c10::IValue& item : values[i].toListRef()) see(item, false);
  }
  return common.value_or(at::Device(kType, current_device()));
}

// Sums and products of integers are queued, since an overlapped save must not make the stream run.
bool queue_product(const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
  if (schema.operator_name() != c10::OperatorName("aten::mul", "out")) return false;
  const auto values = torch::jit::last(stack, 3);
  const at::Tensor out = values[2].toTensor();
  if (out.scalar_type() != at::kLong || out.numel() == 0 || values[1].toTensor().is_cpu() ||
      values[0].toTensor().is_cpu())
    return false;
  queue_of(current_stream(out.device().index()))
      .push([to = host_view(out), a = host_view(values[0].toTensor()),
             b = host_view(values[1].toTensor())] { to.copy_(a.mul(b)); });
  torch::jit::drop(stack, 3);
  stack.emplace_back(out);
  return true;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const at::Device device =
      common_device(schema, torch::jit::last(stack, schema.arguments().size()));
  if (queue_product(schema, *stack)) return;
  const auto is_for_host = [](const c10::Argument& result) {
    return result.type()->kind() == c10::BoolType::Kind ||
           result.type()->kind() == c10::NumberType::Kind;
  };
  if (std::ranges::any_of(schema.returns(), is_for_host))
    synchronize(current_stream(device.index()));
  const InsideKernel uncounted;
  at::native::cpu_fallback(op, stack);
}

at::Tensor& sum_into(const at::Tensor& tensor, at::OptionalIntArrayRef dims, bool keeps_dims,
                     std::optional<at::ScalarType> dtype, at::Tensor& out) {
  TORCH_CHECK(tensor.device() == out.device(), "Expected all tensors to be on the same device");
  const at::Tensor cast = tensor.to(out.scalar_type());
  queue_of(current_stream(out.device().index()))
      .push([=, to = host_view(out), from = host_view(cast),
             over = dims.value_or(at::IntArrayRef()).vec()] {
        to.copy_(at::sum(from, over, keeps_dims, dtype));
      });
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) { library.impl("sum.IntList_out", sum_into); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

}  // namespace simulated
