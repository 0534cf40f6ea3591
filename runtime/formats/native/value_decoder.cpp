#include "formats/native/value_decoder.hpp"

#include <cstring>

#include "state/failure.hpp"
#include "state/limits.hpp"

namespace optstate::detail {
namespace {

// FlatBuffers' verifier does not check that a vector's 8-byte elements are aligned.
template <class T>
T number_at(const fb::Vector<T>& numbers, std::size_t i) {
  T number;
  std::memcpy(&number, numbers.Data() + (i * sizeof number), sizeof number);
  return number;
}

Dims dims_in(const fb::Vector<std::int64_t>& saved) {
  if (saved.size() > kMaxRank)
    fail(Code::limit, "a tensor has more than ", kMaxRank, " dimensions");
  Dims dims;
  for (std::size_t i = 0; i < saved.size(); ++i) dims.push_back(number_at(saved, i));
  return dims;
}

}  // namespace

void require_in_manifest(bool condition, const char* what) {
  if (!condition) fail(Code::bad_format, "the manifest is malformed: ", what);
}

ValueDecoder::ValueDecoder(const m::Manifest& manifest, std::size_t manifest_size,
                           const std::shared_ptr<Payload>& payload)
    : manifest_(manifest),
      payload_(payload),
      budget_((manifest_size * 64) + (std::size_t{1} << 20U)),
      listed_layouts_(fb::VectorLength(manifest.layouts())) {}

void ValueDecoder::spend(std::size_t bytes) {
  if (bytes > budget_) fail(Code::limit, "the manifest expands to far more than its size");
  budget_ -= bytes;
}

std::string ValueDecoder::text(const fb::String* string) {
  require_in_manifest(string != nullptr, "a string is absent");
  spend(string->size());
  return string->str();
}

Key ValueDecoder::key(const m::Key& saved) {
  return saved.name() ? Key(text(saved.name())) : Key(saved.index());
}

const StoredTensor& ValueDecoder::layout(const m::Layout* saved) {
  require_in_manifest(saved != nullptr, "a tensor has no layout");
  const auto [known, is_new] = layouts_.try_emplace(saved);
  StoredTensor& described = known->second;
  if (!is_new) return described;
  described.dtype = dtype_named(saved->dtype()->string_view());
  described.shape = dims_in(*saved->shape());
  described.strides =
      saved->strides() ? dims_in(*saved->strides()) : Dims(row_major_strides(described.shape));
  checked_byte_span(described.dtype, described.shape, described.strides);
  require_in_manifest(is_dense(described.shape, described.strides),
                      "a tensor's strides are not dense");
  described.payload = payload_;
  return described;
}

const StoredTensor& ValueDecoder::layout_at(std::uint32_t position) {
  require_in_manifest(position < listed_layouts_.size(), "a layout does not exist");
  const StoredTensor*& known = listed_layouts_[position];
  if (known == nullptr) known = &layout(manifest_.layouts()->Get(position));
  return *known;
}

void ValueDecoder::place(StoredTensor& tensor, std::int64_t offset, const Value& element) const {
  const std::vector<Block>& blocks = payload_->blocks;
  const std::uint64_t room = blocks.empty() ? 0 : blocks.back().end() - blocks.front().offset;
  const auto start = static_cast<std::uint64_t>(offset);
  const std::uint64_t size = TensorInfo{tensor.dtype, tensor.shape}.bytes();
  require_in_manifest(start <= room && size <= room - start && start % 64 == 0,
                      "a tensor lies outside the payload, or is misaligned");
  tensor.offset = start + (blocks.empty() ? 0 : blocks.front().offset);
  if (element.is<None>()) return;
  tensor.element = element_of(element);
  require_in_manifest(!std::holds_alternative<None>(tensor.element),
                      "a tensor's element is no number");
}

Value ValueDecoder::tensor(const m::Value& saved) {
  auto stored = std::make_shared<StoredTensor>(layout(saved.layout()));
  const bool has_element = fb::VectorLength(saved.items()) == 1;
  place(*stored, saved.integer(), has_element ? value(*saved.items()->Get(0), kMaxDepth) : Value());
  return Stored(std::move(stored));
}

ValueDecoder::Column::Column(ValueDecoder& decoder, const m::Column& saved, int depth)
    : decoder_(&decoder), saved_(&saved), depth_(depth) {
  if (depth > kMaxDepth) fail(Code::limit, "values nest more than ", kMaxDepth, " deep");
  const std::array sizes = {fb::VectorLength(saved.integers()), fb::VectorLength(saved.reals()),
                            fb::VectorLength(saved.layouts()), fb::VectorLength(saved.values())};
  size_ = static_cast<fb::uoffset_t>(std::ranges::max(sizes));
  require_in_manifest(
      std::ranges::count(sizes, 0) >= 3 && fb::VectorLength(saved.offsets()) == sizes[2],
      "a column is not exactly one thing");
  decoder.spend(size_ * (sizes[2] > 0 ? sizeof(StoredTensor) : sizeof(Value)));
  if (sizes[2] == 0) return;
  tensors_ = std::make_shared<BulkVector<StoredTensor>>();
  tensors_->reserve(size_);
  if (saved.elements() != nullptr)
    elements_ = std::make_unique<Column>(decoder, *saved.elements(), kMaxDepth);
}

Value ValueDecoder::Column::next() {
  require_in_manifest(next_ < size_, "a column is too short");
  const fb::uoffset_t i = next_++;
  if (!tensors_) {
    if (fb::VectorLength(saved_->integers()) > 0) return number_at(*saved_->integers(), i);
    if (fb::VectorLength(saved_->reals()) > 0) return number_at(*saved_->reals(), i);
    return decoder_->value(*saved_->values()->Get(i), depth_);
  }
  StoredTensor& tensor = tensors_->emplace_back(decoder_->layout_at(saved_->layouts()->Get(i)));
  const bool has_element = elements_ && c10::multiply_integers(tensor.shape) == 1;
  decoder_->place(tensor, number_at(*saved_->offsets(), i),
                  has_element ? elements_->next() : Value());
  return Stored(tensors_, &tensor);
}

template <class Sequence>
Sequence ValueDecoder::items(const fb::Vector<fb::Offset<m::Value>>* saved, const m::Column* column,
                             int depth) {
  require_in_manifest((saved == nullptr) != (column == nullptr), "a list has no items");
  Sequence out;
  if (column == nullptr) {
    out.reserve(saved->size());
    for (const m::Value* item : *saved) out.push_back(value(*item, depth + 1));
    return out;
  }
  Column values(*this, *column, depth + 1);
  out.reserve(values.remaining());
  while (values.remaining() > 0) out.push_back(values.next());
  return out;
}

Object ValueDecoder::object(const m::Object* saved, int depth) {
  require_in_manifest(saved != nullptr && saved->form() <= 2 && saved->entries()->size() % 2 == 0,
                      "an object is incomplete");
  return {text(saved->module_()),
          text(saved->name()),
          static_cast<Object::Form>(saved->form()),
          items<Tuple>(saved->arguments(), nullptr, depth),
          value(*saved->state(), depth + 1),
          items<List>(saved->items(), nullptr, depth),
          items<List>(saved->entries(), nullptr, depth)};
}

Map ValueDecoder::map(const m::Value& saved, int depth) {
  List values = items<List>(saved.items(), saved.column(), depth);
  require_in_manifest(saved.kind() == m::Kind::Map && saved.keys() != nullptr &&
                          saved.keys()->size() == values.size(),
                      "a map's keys and items do not pair up");
  Map entries;
  entries.reserve(values.size());
  for (fb::uoffset_t i = 0; i < values.size(); ++i)
    require_in_manifest(entries.insert(key(*saved.keys()->Get(i)), std::move(values[i])),
                        "a map has a key twice");
  if (saved.object())
    entries.subclass = std::make_shared<const Object>(object(saved.object(), depth));
  return entries;
}

Value ValueDecoder::value(const m::Value& saved, int depth) {
  if (depth > kMaxDepth) fail(Code::limit, "values nest more than ", kMaxDepth, " deep");
  switch (saved.kind()) {
    case m::Kind::Null: return {};
    case m::Kind::Bool: return saved.integer() != 0;
    case m::Kind::Integer: return saved.integer();
    case m::Kind::Real: return saved.real();
    case m::Kind::String: return text(saved.text());
    case m::Kind::Bytes: return Bytes{text(saved.text())};
    case m::Kind::Tuple: return items<Tuple>(saved.items(), saved.column(), depth);
    case m::Kind::List: return items<List>(saved.items(), saved.column(), depth);
    case m::Kind::Map: return map(saved, depth);
    case m::Kind::Tensor: return tensor(saved);
    case m::Kind::Sparse:
      require_in_manifest(fb::VectorLength(saved.items()) == 2, "a sparse tensor lacks a part");
      return make_sparse(
          layout(saved.layout()).shape,
          {tensor(*saved.items()->Get(0)), tensor(*saved.items()->Get(1)), saved.integer() != 0});
    case m::Kind::Object: return object(saved.object(), depth);
  }
  fail(Code::bad_format, "the manifest has a kind of value that this version does not know");
}

}  // namespace optstate::detail
