// Decides where each loaded tensor goes, then brings the bytes there.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "device/arena.hpp"
#include "device/chunk_reader.hpp"
#include "device/value_checks.hpp"
#include "optstate/error.hpp"
#include "optstate/options.hpp"
#include "state/address_index.hpp"

namespace optstate::detail {

struct Target {
  at::Device device = at::kCPU;
  /// For a new tensor. Nothing keeps the source's order of dimensions.
  std::optional<c10::DimVector> strides{};
  /// What the new value replaces, if anything.
  at::Tensor live{};
  /// `live` must be filled in every mode, as a module's tensors are. Its shape and dtype match.
  bool keep_identity = false;
  /// `live` is memory of a parameter or its gradient, so it stays only if that is given the same
  /// tensor.
  bool is_borrowed = false;
};

/// What a transfer will be asked for, so that it can make room once. Too little is no error.
struct Expected {
  std::size_t bytes = 0;
  std::size_t tensors = 0;

  /// An upper bound for a new CPU tensor with no cast.
  void add(const Value& tensor);
};

class Transfer {
 public:
  Transfer(LoadMode mode, bool verify, WorkOptions work, const Expected& expected = {})
      : mode_(mode),
        verify_(verify),
        work_(std::move(work)),
        arena_(expected.bytes),
        expected_tensors_(expected.tensors) {
    jobs_.reserve(expected.tensors);
  }

  /// The tensor that will hold `source`, a stored tensor or one in memory. Sources that are one
  /// tensor stay one. Throws Error if `target.live` must be filled and cannot be.
  at::Tensor place(const Value& source, const Target& target);

  /// Has a stored tensor's checksums verified, and no more.
  void verify(const Stored& source);

  /// Has read() apply a rule on values, in the same pass.
  void check(RuledTensor subject);
  /// Shows a tensor's elements to `inspector`, now or in that pass. Of a sparse one, its values.
  void inspect(const Value& source, Inspector inspector);

  /// Fills the new tensors and verifies all. Changes nothing that is live. If nothing is damaged,
  /// it throws Error for a broken rule.
  std::vector<Damage> read();
  /// Fills the live tensors.
  std::vector<Damage> overwrite();
  /// The dense ones among them.
  std::vector<at::Tensor> overwritten() const;

  std::uint64_t bytes_mapped() const { return bytes_mapped_; }
  std::uint64_t bytes_copied() const { return bytes_copied_; }
  /// Whether the mode is `map`, and a file was compressed.
  bool could_not_map() const { return mode_ == LoadMode::map && reads_compressed_; }
  bool overwrites_any() const { return overwrites_any_; }
  bool all_verified() const { return all_verified_; }

 private:
  struct Placed {
    Placed(const Value& source, at::Tensor holder);
    Value source() const { return stored ? Value(stored) : Value(data); }

    Stored stored;
    at::Tensor data;
    at::Tensor tensor;
  };
  /// Tensors by an address, to keep those that are tied as one.
  struct Index {
    AddressIndex numbers;
    BulkVector<Placed> placed;
  };

  /// The tensor that was placed at this address before, or null if it is to be this one.
  const Placed* claim(Index& index, std::uint64_t address) const;
  at::Tensor place_sparse(const Value& source, const Target& target);
  bool fill_live(const Value& source, const Target& target);
  at::Tensor make_new(const Value& source, const Target& target);
  at::Tensor map(const Stored& source);
  at::Tensor allocate(at::ScalarType dtype, at::IntArrayRef shape, at::IntArrayRef strides,
                      at::Device device);
  void fill(const at::Tensor& destination, const Value& source, bool overwrites);
  void add_inspection(const Value& source, const Inspector& inspector);
  at::Tensor fetch(const Value& source) const;

  LoadMode mode_;
  bool verify_;
  WorkOptions work_;
  Arena arena_;
  std::size_t expected_tensors_;
  Mappings mappings_;
  std::map<const std::byte*, const std::byte*> mapped_ranges_;
  Index new_by_source_;
  Index live_by_address_;
  ValueChecks checks_;
  std::deque<Inspector> inspectors_;
  BulkVector<ReadJob> jobs_;
  std::vector<TensorCopy> new_copies_;
  std::vector<TensorCopy> live_copies_;
  std::vector<at::Tensor> sparse_;
  std::optional<ChunkReader> reader_;
  std::uint64_t bytes_mapped_ = 0;
  std::uint64_t bytes_copied_ = 0;
  bool overwrites_any_ = false;
  bool all_verified_ = true;
  bool reads_compressed_ = false;
};

inline bool fills_live_tensors(LoadMode mode) {
  return mode == LoadMode::automatic || mode == LoadMode::in_place;
}

inline constexpr const char* kCouldNotMap =
    "the checkpoint is compressed, so its tensors were read into memory and not mapped";

/// A whole transfer of its own. Throws Error for damage.
at::Tensor fetch_now(const Value& source, bool verify, int max_threads);

/// Whether it is a tensor with bytes in a file that cannot be mapped, since it is in a store or
/// has compressed chunks. Opens its pieces.
bool is_remote(const Value& tensor);

/// Verifies one stored tensor's checksums. Throws Error for damage.
void verify_now(const Stored& source);

/// `subject` may be empty, if the problem will get a path.
Problem damage_problem(const Damage& damage, const std::string& subject);

}  // namespace optstate::detail
