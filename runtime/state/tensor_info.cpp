#include "state/tensor_info.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "state/failure.hpp"
#include "state/limits.hpp"

namespace optstate::detail {
namespace {

template <class Element, class Number>
Value read_number(const void* bytes) {
  Element element;
  std::memcpy(&element, bytes, sizeof element);
  return static_cast<Number>(element);
}

// A scheduler that computes with NumPy leaves `scalar(dtype('f8'), bytes)` as the learning rate.
Value numpy_number(const Object& object) {
  if (!object.module.starts_with("numpy") || object.name != "scalar" ||
      object.arguments.size() != 2)
    return {};
  const auto* const type = object.arguments[0].get_if<Object>();
  const auto* const bytes = object.arguments[1].get_if<Bytes>();
  if (type == nullptr || bytes == nullptr || type->arguments.empty()) return {};
  for (const auto& [code, dtype] : {std::pair("f8", at::kDouble),
                                    {"f4", at::kFloat},
                                    {"i8", at::kLong},
                                    {"i4", at::kInt},
                                    {"b1", at::kBool}}) {
    if (type->arguments[0] == Value(code) && bytes->data.size() == c10::elementSize(dtype)) {
      return number_from_bytes(dtype, bytes->data.data());
    }
  }
  return {};
}

// Dimensions from the smallest stride to the largest.
c10::DimVector fastest_first(at::IntArrayRef strides) {
  c10::DimVector order(strides.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::sort(order, [&](std::int64_t a, std::int64_t b) {
    return strides[a] != strides[b] ? strides[a] < strides[b] : a > b;
  });
  return order;
}

}  // namespace

std::uint64_t StoredTensor::byte_span() const { return checked_byte_span(dtype, shape, strides); }

std::optional<TensorInfo> info_of(const Value& value) {
  if (const auto* tensor = value.get_if<at::Tensor>()) return info_of(*tensor);
  const auto* stored = value.get_if<Stored>();
  if (stored == nullptr) return std::nullopt;
  const StoredTensor& s = **stored;
  return TensorInfo{s.cast_to.value_or(s.dtype), s.shape, s.sparse != nullptr};
}

at::IntArrayRef strides_of(const Value& source) {
  const auto* const stored = source.get_if<Stored>();
  return stored != nullptr ? at::IntArrayRef((*stored)->strides)
                           : source.as<at::Tensor>().strides();
}

std::uint64_t address_of(const Value& source) {
  const auto* const stored = source.get_if<Stored>();
  const auto number = [](const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); };
  if (stored == nullptr) return number(source.as<at::Tensor>().const_data_ptr());
  const StoredTensor& s = **stored;
  return s.pieces ? number(s.pieces.get())
                  : s.offset + (number(s.payload.get()) * 0x9E3779B97F4A7C15U);
}

bool same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.const_data_ptr() == b.const_data_ptr() && a.scalar_type() == b.scalar_type() &&
         a.sizes() == b.sizes() && same_layout(a.sizes(), a.strides(), b.strides()) &&
         a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
}

bool same_source(const Value& a, const Value& b) {
  if (a.is<Stored>() != b.is<Stored>()) return false;
  if (!a.is<Stored>()) return same_view(a.as<at::Tensor>(), b.as<at::Tensor>());
  const StoredTensor& x = *a.as<Stored>();
  const StoredTensor& y = *b.as<Stored>();
  return x.payload == y.payload && x.pieces == y.pieces && x.offset == y.offset &&
         x.dtype == y.dtype && x.cast_to == y.cast_to && x.shape == y.shape &&
         x.strides == y.strides;
}

bool is_real_number_dtype(at::ScalarType dtype) {
  constexpr std::uint64_t kZero = 0;
  return !number_from_bytes(dtype, &kZero).is<None>();
}

Value number_from_bytes(at::ScalarType dtype, const void* element) {
  switch (dtype) {
    case at::kBool: return read_number<std::uint8_t, bool>(element);
    case at::kByte: return read_number<std::uint8_t, std::int64_t>(element);
    case at::kChar: return read_number<std::int8_t, std::int64_t>(element);
    case at::kShort: return read_number<std::int16_t, std::int64_t>(element);
    case at::kInt: return read_number<std::int32_t, std::int64_t>(element);
    case at::kLong: return read_number<std::int64_t, std::int64_t>(element);
    case at::kHalf: return read_number<c10::Half, double>(element);
    case at::kBFloat16: return read_number<c10::BFloat16, double>(element);
    case at::kFloat: return read_number<float, double>(element);
    case at::kDouble: return read_number<double, double>(element);
    default: return {};
  }
}

Element element_of(const Value& number) {
  if (const auto* real = number.get_if<double>()) return *real;
  if (const auto* integer = number.get_if<std::int64_t>()) return *integer;
  return number.is<bool>() ? Element(number.as<bool>()) : Element();
}

Value number_of(const Value& value) {
  if (value.is<double>() || value.is<std::int64_t>() || value.is<bool>()) return value;
  if (const auto* stored = value.get_if<Stored>())
    return std::visit([](auto element) { return Value(element); }, (*stored)->element);
  if (const auto* object = value.get_if<Object>()) return numpy_number(*object);
  const auto* tensor = value.get_if<at::Tensor>();
  if (tensor == nullptr || tensor->numel() != 1 || tensor->layout() != at::kStrided ||
      tensor->is_meta() || !is_real_number_dtype(tensor->scalar_type())) {
    return {};
  }
  if (tensor->is_cpu() && !tensor->is_neg())
    return number_from_bytes(tensor->scalar_type(), tensor->const_data_ptr());
  const at::Tensor host = tensor->resolve_neg().cpu();
  return number_from_bytes(host.scalar_type(), host.const_data_ptr());
}

std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

std::optional<at::ScalarType> find_dtype(std::string_view name) {
  static const Dict<at::ScalarType> known = [] {
    Dict<at::ScalarType> dtypes;
    for (int i = 0; i < static_cast<int>(at::ScalarType::Undefined); ++i) {
      const auto dtype = static_cast<at::ScalarType>(i);
      if (!c10::isQIntType(dtype)) dtypes.insert(dtype_name(dtype), dtype);
    }
    return dtypes;
  }();
  const at::ScalarType* const found = known.find(name);
  return found == nullptr ? std::nullopt : std::optional(*found);
}

at::ScalarType dtype_named(std::string_view name) {
  const std::optional<at::ScalarType> dtype = find_dtype(name);
  if (!dtype) fail(Code::unsupported, "this libtorch has no dtype ", name.substr(0, 40));
  return *dtype;
}

std::string shape_text(at::IntArrayRef shape) { return c10::str(shape); }

std::uint64_t checked_byte_span(at::ScalarType dtype, at::IntArrayRef shape,
                                at::IntArrayRef strides) {
  if (shape.size() > kMaxRank)
    fail(Code::limit, "a tensor has more than ", kMaxRank, " dimensions");
  bool bad = shape.size() != strides.size();
  auto bytes = static_cast<std::int64_t>(c10::elementSize(dtype));
  std::int64_t span = 1;
  for (std::size_t i = 0; i < shape.size() && !bad; ++i) {
    const std::int64_t size = std::max<std::int64_t>(shape[i], 1);
    std::int64_t reach = 0;
    bad = shape[i] < 0 || strides[i] < 0 || __builtin_mul_overflow(bytes, size, &bytes) ||
          __builtin_mul_overflow(size - 1, strides[i], &reach) ||
          __builtin_add_overflow(span, reach, &span);
  }
  if (bad || __builtin_mul_overflow(span, c10::elementSize(dtype), &span)) {
    fail(Code::bad_format, "a tensor has the impossible shape ", shape, " with strides ", strides);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : static_cast<std::uint64_t>(span);
}

bool is_row_major(at::IntArrayRef shape, at::IntArrayRef strides) {
  std::int64_t expected = 1;
  for (std::size_t dim = shape.size(); dim-- > 0; expected *= shape[dim]) {
    if (strides[dim] != expected) return false;
  }
  return true;
}

bool is_dense(at::IntArrayRef shape, at::IntArrayRef strides) {
  if (is_row_major(shape, strides) || std::ranges::count(shape, 0) > 0) return true;
  std::int64_t expected = 1;
  for (const std::int64_t dim : fastest_first(strides)) {
    if (shape[dim] != 1 && strides[dim] != expected) return false;
    expected *= shape[dim];
  }
  return true;
}

bool same_layout(at::IntArrayRef shape, at::IntArrayRef a, at::IntArrayRef b) {
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] > 1 && a[i] != b[i]) return false;
  }
  return true;
}

c10::DimVector row_major_strides(at::IntArrayRef shape) {
  c10::DimVector strides(shape.size());
  std::int64_t next = 1;
  for (std::size_t i = shape.size(); i-- > 0;) {
    strides[i] = next;
    if (__builtin_mul_overflow(next, std::max<std::int64_t>(shape[i], 1), &next)) next = -1;
  }
  return strides;
}

c10::DimVector dense_strides(at::IntArrayRef shape, at::IntArrayRef strides) {
  c10::DimVector dense(strides);
  if (is_dense(shape, strides)) return dense;
  if (std::ranges::count(strides, 0) > 0) return row_major_strides(shape);
  std::int64_t next = 1;
  for (const std::int64_t dim : fastest_first(strides)) {
    dense[dim] = next;
    next *= shape[dim];
  }
  return dense;
}

at::Tensor tensor_over(c10::Storage storage, at::ScalarType dtype, at::IntArrayRef shape,
                       at::IntArrayRef strides, std::int64_t offset) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                               c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, offset);
  return tensor;
}

at::Tensor scalar_tensor(double number, at::ScalarType dtype) {
  if (dtype != at::kFloat) return at::scalar_tensor(number, dtype);
  // One for each parameter's step, so it pays to go past the dispatcher.
  const at::Tensor tensor = at::detail::empty_cpu({}, dtype);
  *tensor.mutable_data_ptr<float>() = static_cast<float>(number);
  return tensor;
}

c10::Storage borrowed_storage(std::span<std::byte> bytes) {
  return {c10::Storage::use_byte_size_t(), bytes.size(), at::DataPtr(bytes.data(), at::kCPU)};
}

bool is_plain_dense(const at::Tensor& tensor) {
  return !tensor.is_quantized() && !tensor.is_meta() && !tensor.is_nested() &&
         tensor.layout() == at::kStrided && tensor.has_storage() && !tensor._is_zerotensor() &&
         (tensor.numel() == 0 || tensor.storage().data() != nullptr);
}

void require_plain(const at::Tensor& tensor) {
  if (is_plain_dense(tensor)) return;
  if (tensor.is_quantized()) fail(Code::unsupported, "is quantized; save its int_repr() and scale");
  if (tensor.is_meta())
    fail(Code::unsupported, "is on the meta device, which holds no data; materialize it first");
  if (tensor.is_nested())
    fail(Code::unsupported, "is a nested tensor; save the list that unbind() gives");
  if (!tensor.is_sparse() && tensor.layout() != at::kStrided) {
    fail(Code::unsupported, "has the layout ", tensor.layout(),
         "; only strided and COO are saved, so convert it with to_sparse_coo()");
  }
  if (!tensor.is_sparse()) fail(Code::unsupported, "has no storage of its own");
}

SparseParts sparse_parts(const Value& tensor) {
  if (const auto* data = tensor.get_if<at::Tensor>()) {
    return {data->_indices(), data->_values(), data->is_coalesced()};
  }
  const StoredSparse& stored = *tensor.as<Stored>()->sparse;
  return {stored.indices, stored.values, stored.coalesced};
}

Stored make_sparse(at::IntArrayRef shape, const SparseParts& parts) {
  const std::optional<TensorInfo> indices = info_of(parts.indices);
  const std::optional<TensorInfo> values = info_of(parts.values);
  if (!indices || !values || indices->sparse || values->sparse || indices->dtype != at::kLong ||
      indices->shape.size() != 2 || indices->shape[0] > std::ssize(shape) ||
      values->shape.empty() || values->shape[0] != indices->shape[1] ||
      values->shape.slice(1) != shape.slice(static_cast<std::size_t>(indices->shape[0]))) {
    fail(Code::bad_format, "a sparse tensor's indices and values do not fit its shape ", shape);
  }
  checked_byte_span(values->dtype, shape, row_major_strides(shape));
  const StoredSparse sparse{parts.indices.as<Stored>(), parts.values.as<Stored>(), parts.coalesced};
  return std::make_shared<StoredTensor>(
      StoredTensor{.dtype = values->dtype,
                   .shape = Dims(shape),
                   .sparse = std::make_shared<StoredSparse>(sparse)});
}

}  // namespace optstate::detail
