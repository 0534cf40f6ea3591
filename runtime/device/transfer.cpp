#include "device/transfer.hpp"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <unordered_set>

#include "device/copy.hpp"
#include "device/overlaps.hpp"
#include "device/window.hpp"
#include "state/failure.hpp"
#include "state/pieces.hpp"

namespace optstate::detail {
namespace {

bool is_expanded(const at::Tensor& tensor) {
  return at::has_internal_overlap(tensor) == at::MemOverlap::Yes;
}

// The order of dimensions decides how a step rounds.
bool has_wanted_layout(const Value& source, const Target& target) {
  const at::IntArrayRef shape = target.live.sizes();
  return shape.size() < 2 ||
         same_layout(shape, dense_strides(shape, target.live.strides()),
                     target.strides ? *target.strides : dense_strides(shape, strides_of(source)));
}

// One index of each dimension along which `like` repeats its elements.
at::Tensor without_repeats(at::Tensor tensor, const at::Tensor& like) {
  for (std::int64_t dim = 0; dim < like.dim(); ++dim) {
    if (like.stride(dim) == 0) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

}  // namespace

void Expected::add(const Value& tensor) {
  const TensorInfo info = *info_of(tensor);
  if (info.sparse) return;
  // Expanded views can claim any size. Address space is plentiful, but not without end.
  constexpr std::size_t kMost = std::size_t{1} << 40U;
  const std::size_t size = std::min(info.bytes(), kMost);
  bytes =
      std::min(bytes + size + (size >= kLargeTensorBytes ? kBlockBytes : kTensorAlignment), kMost);
  ++tensors;
}

at::Tensor Transfer::place(const Value& source, const Target& target) {
  const TensorInfo info = *info_of(source);
  if (const auto* tensor = source.get_if<at::Tensor>()) require_plain(*tensor);
  if (target.device.is_meta())
    fail(Code::unsupported,
         "belongs on the meta device, which holds no data; call to_empty() first");
  if (info.sparse) return place_sparse(source, target);
  const at::Tensor& live = target.live;
  const bool reusable = fills_live_tensors(mode_) && live.defined() &&
                        live.layout() == at::kStrided && live.device() == target.device &&
                        live.scalar_type() == info.dtype && live.sizes() == info.shape &&
                        !is_expanded(live) &&
                        (mode_ == LoadMode::in_place || has_wanted_layout(source, target));
  if ((reusable || target.keep_identity) && fill_live(source, target)) return live;
  return make_new(source, target);
}

at::Tensor Transfer::place_sparse(const Value& source, const Target& target) {
  const SparseParts parts = sparse_parts(source);
  const at::Tensor indices = make_new(parts.indices, {.device = target.device});
  const at::Tensor values = make_new(parts.values, {.device = target.device});
  sparse_.push_back(at::_sparse_coo_tensor_unsafe(indices, values, info_of(source)->shape,
                                                  values.options().layout(at::kSparse)));
  sparse_.back()._coalesced_(parts.coalesced);
  if (!target.keep_identity) return sparse_.back();
  live_copies_.push_back({target.live, sparse_.back()});
  overwrites_any_ = true;
  return target.live;
}

// Returns false where the live tensor is already spoken for, and may be replaced.
bool Transfer::fill_live(const Value& source, const Target& target) {
  const at::Tensor& live = target.live;
  if (live.numel() == 0) return true;
  require_plain(live);
  if (is_expanded(live)) {
    const at::Tensor whole = fetch(source);
    if (Value(without_repeats(whole, live).expand(live.sizes())) != Value(whole)) {
      fail(Code::unsupported,
           "is an expanded tensor, but its saved elements do not repeat; clone() it before the "
           "load");
    }
    fill(without_repeats(live.detach(), live), without_repeats(whole, live), true);
    return true;
  }
  if (const Placed* earlier = claim(live_by_address_, address_of(live))) {
    const bool same_memory = same_view(earlier->tensor, live);
    if (same_memory && same_source(earlier->source(), source)) return true;
    const bool may_replace = mode_ == LoadMode::automatic && !target.keep_identity;
    if (may_replace && (same_memory || target.is_borrowed)) return false;
    Problems clash;
    collect_problems("", clash, [&] {
      require_all_can_hold({{earlier->tensor, earlier->source()}, {live, source}},
                           std::bind_front(&Transfer::fetch, this));
    });
    if (!clash.empty() && clash.front().code != Code::ambiguous) throw Error("", clash);
    if (!clash.empty() && may_replace) return false;
    if (!clash.empty())
      fail(Code::ambiguous,
           "is tied to another tensor, but the two were saved with different values; untie them, "
           "or skip one");
    if (same_memory) return true;
  } else if (target.is_borrowed && mode_ == LoadMode::automatic) {
    live_by_address_.numbers[address_of(live)] = AddressIndex::kNone;
    return false;
  }
  live_by_address_.placed.emplace_back(source, live);
  fill(live, source, true);
  return true;
}

Transfer::Placed::Placed(const Value& source, at::Tensor holder) : tensor(std::move(holder)) {
  if (source.is<Stored>()) {
    stored = source.as<Stored>();
  } else {
    data = source.as<at::Tensor>();
  }
}

const Transfer::Placed* Transfer::claim(Index& index, std::uint64_t address) const {
  if (index.placed.empty()) {
    index.numbers.reserve(expected_tensors_);
    index.placed.reserve(expected_tensors_);
  }
  std::uint32_t& number = index.numbers[address];
  if (number < index.placed.size()) return &index.placed[number];
  number = static_cast<std::uint32_t>(index.placed.size());
  return nullptr;
}

at::Tensor Transfer::make_new(const Value& source, const Target& target) {
  const TensorInfo info = *info_of(source);
  const c10::DimVector strides =
      target.strides ? *target.strides : dense_strides(info.shape, strides_of(source));
  if (info.numel() == 0) return allocate(info.dtype, info.shape, strides, target.device);
  const Placed* const earlier = claim(new_by_source_, address_of(source));
  if (earlier != nullptr && same_source(earlier->source(), source) &&
      earlier->tensor.device() == target.device && earlier->tensor.strides() == strides) {
    return earlier->tensor;
  }
  at::Tensor tensor;
  if (mode_ == LoadMode::map && same_layout(info.shape, strides, strides_of(source))) {
    if (const auto* stored = source.get_if<Stored>()) {
      if (target.device.is_cpu()) tensor = map(*stored);
    } else if (source.as<at::Tensor>().device() == target.device) {
      tensor = source.as<at::Tensor>().detach();
    }
  }
  if (tensor.defined()) {
    if (tensor.strides() != strides) tensor = tensor.as_strided(info.shape, strides);
    bytes_mapped_ += tensor.nbytes();
  } else {
    tensor = allocate(info.dtype, info.shape, strides, target.device);
    fill(tensor, source, false);
  }
  if (earlier == nullptr) new_by_source_.placed.emplace_back(source, tensor);
  return tensor;
}

// Undefined for bytes that are in pieces, remote, compressed or misaligned, need a cast, or already
// belong to another tensor.
at::Tensor Transfer::map(const Stored& source) {
  if (source->pieces || is_remote(source) || source->payload->file->is_compressed ||
      source->cast_to || source->offset % c10::elementSize(source->dtype) != 0)
    return {};
  std::shared_ptr<Mapping>& mapping = mappings_[source->payload->file.get()];
  if (mapping == nullptr) mapping = std::make_shared<Mapping>(*source->payload->file->local());
  const std::size_t size = source->byte_span();
  const std::byte* const begin = mapping->data() + source->offset;
  const auto after = mapped_ranges_.lower_bound(begin + size);
  if (after != mapped_ranges_.begin() && std::prev(after)->second > begin) return {};
  mapped_ranges_.emplace_hint(after, begin, begin + size);
  verify(source);
  return tensor_over(storage_in(mapping, source->offset, size), source->dtype, source->shape,
                     source->strides);
}

at::Tensor Transfer::allocate(at::ScalarType dtype, at::IntArrayRef shape, at::IntArrayRef strides,
                              at::Device device) {
  if (!device.is_cpu())
    return at::empty_strided(shape, strides, at::TensorOptions(dtype).device(device));
  return tensor_over(arena_.allocate(checked_byte_span(dtype, shape, strides)), dtype, shape,
                     strides);
}

void Transfer::verify(const Stored& source) {
  if (source->sparse) {
    verify(source->sparse->indices);
    verify(source->sparse->values);
    return;
  }
  if (source->pieces) {
    for (const Piece& piece : *source->pieces) verify(piece.open());
    return;
  }
  all_verified_ = all_verified_ && verify_ && source->payload->checksum != Checksum::none;
  reads_compressed_ = reads_compressed_ || source->payload->file->is_compressed;
  jobs_.push_back({source});
}

void Transfer::fill(const at::Tensor& destination, const Value& source, bool overwrites) {
  overwrites_any_ = overwrites_any_ || overwrites;
  std::vector<TensorCopy>& copies = overwrites ? live_copies_ : new_copies_;
  if (const auto* data = source.get_if<at::Tensor>()) {
    if (same_view(destination, *data)) return;
    copies.push_back({destination, *data});
  } else if (const Stored& stored = source.as<Stored>(); stored->pieces) {
    for (const Piece& piece : *stored->pieces)
      fill(view_of(destination, piece.box), piece.open(), overwrites);
    return;
  } else if (is_window(stored->shape, stored->strides)) {
    verify(stored);
    jobs_.back().destination = destination;
    jobs_.back().overwrites = overwrites;
  } else {
    // A view whose elements repeat or interleave, as torch.save writes them: its whole span is read
    // first.
    const auto length =
        static_cast<std::int64_t>(stored->byte_span() / c10::elementSize(stored->dtype));
    const at::Tensor span = allocate(stored->dtype, {length}, {1}, at::kCPU);
    verify(std::make_shared<StoredTensor>(
        StoredTensor{stored->dtype, {}, {length}, {1}, stored->payload, stored->offset}));
    jobs_.back().destination = span;
    copies.push_back({destination, span.as_strided(stored->shape, stored->strides)});
  }
  bytes_copied_ += destination.nbytes();
}

void Transfer::check(RuledTensor subject) {
  const ValueCheck& check = checks_.add(std::move(subject));
  inspect(check.subject.tensor, [&check](const at::Tensor& part) { check.inspect(part); });
}

void Transfer::inspect(const Value& source, Inspector inspector) {
  add_inspection(source, inspectors_.emplace_back(std::move(inspector)));
}

void Transfer::add_inspection(const Value& source, const Inspector& inspector) {
  if (const auto* data = source.get_if<at::Tensor>()) return inspector(*data);
  const Stored& stored = source.as<Stored>();
  if (stored->sparse) return add_inspection(stored->sparse->values, inspector);
  if (stored->pieces) {
    for (const Piece& piece : *stored->pieces) add_inspection(piece.open(), inspector);
  } else if (is_window(stored->shape, stored->strides) &&
             stored->offset % c10::elementSize(stored->dtype) == 0) {
    jobs_.push_back({.source = stored, .inspector = &inspector});
  } else {
    inspector(fetch(source));
  }
}

at::Tensor Transfer::fetch(const Value& source) const {
  return fetch_now(source, verify_, work_.max_threads);
}

std::vector<Damage> Transfer::read() {
  arena_.seal();
  std::vector<Damage> damage = reader_.emplace(std::move(jobs_), mappings_, verify_, work_).read();
  if (!damage.empty()) return damage;
  checks_.require_unbroken();
  std::vector<Filling> views;
  for (const Placed& live : live_by_address_.placed) {
    if (live.tensor.storage().use_count() > 1) views.push_back({live.tensor, live.source()});
  }
  require_all_can_hold(std::move(views), std::bind_front(&Transfer::fetch, this));

  // A source in memory may be a live tensor that is overwritten before its own turn.
  std::unordered_set<const c10::StorageImpl*> overwritten;
  for (const TensorCopy& copy : live_copies_) {
    if (copy.to.has_storage()) overwritten.insert(copy.to.storage().unsafeGetStorageImpl());
  }
  for (TensorCopy& copy : live_copies_) {
    if (copy.from.has_storage() && overwritten.contains(copy.from.storage().unsafeGetStorageImpl()))
      copy.from = fetch(copy.from);
  }
  copy_all(new_copies_);
  for (const at::Tensor& sparse : sparse_) {
    const at::Tensor indices = sparse._indices();
    for (std::int64_t dim = 0; dim < indices.size(0) && indices.numel() > 0; ++dim) {
      if (indices[dim].min().item<std::int64_t>() < 0 ||
          indices[dim].max().item<std::int64_t>() >= sparse.size(dim)) {
        fail(Code::bad_format, "a sparse tensor has an index outside its shape ", sparse.sizes());
      }
    }
  }
  return {};
}

std::vector<Damage> Transfer::overwrite() {
  // Autograd then notices if a graph that saved the old values is still in use.
  for (const Placed& live : live_by_address_.placed) {
    if (!live.tensor.is_inference()) live.tensor.unsafeGetTensorImpl()->bump_version();
  }
  std::vector<Damage> damage = reader_.value().overwrite();
  copy_all(live_copies_);
  return damage;
}

std::vector<at::Tensor> Transfer::overwritten() const {
  std::vector<at::Tensor> tensors;
  for (const Placed& live : live_by_address_.placed) tensors.push_back(live.tensor);
  return tensors;
}

at::Tensor fetch_now(const Value& source, bool verify, int max_threads) {
  Transfer transfer(LoadMode::direct, verify, {.max_threads = max_threads});
  at::Tensor tensor = transfer.place(source, {});
  for (const Damage& damage : transfer.read()) raise(damage_problem(damage, "a tensor"));
  return tensor;
}

bool is_remote(const Value& tensor) {
  if (!tensor.is<Stored>()) return false;
  const StoredTensor& stored = *tensor.as<Stored>();
  if (stored.sparse) return is_remote(stored.sparse->values);
  if (stored.pieces) return !stored.pieces->empty() && is_remote(stored.pieces->front().open());
  return stored.payload && stored.payload->file && stored.payload->file->local() == nullptr;
}

void verify_now(const Stored& source) {
  Transfer transfer(LoadMode::direct, /*verify=*/true, {});
  transfer.verify(source);
  for (const Damage& damage : transfer.read()) raise(damage_problem(damage, "a tensor"));
}

Problem damage_problem(const Damage& damage, const std::string& subject) {
  const Payload& payload = *damage.payload;
  const Block& stored =
      payload.packed ? payload.packed->chunk_at(damage.block.offset).stored : damage.block;
  return {.code = Code::damaged,
          .message = c10::str(subject, subject.empty() ? "" : " ",
                              "is damaged: ", damage_text(*payload.file, stored, damage.fault))};
}

}  // namespace optstate::detail
