// Reading and writing .optstate files.
#pragma once

#include <memory>
#include <string>

#include "device/image.hpp"
#include "formats/labels.hpp"
#include "formats/native/header.hpp"
#include "state/document.hpp"
#include "storage/location.hpp"

namespace optstate::detail {

/// The byte tensor in which an optstate::Optimizer puts a whole file when torch::save is called.
inline constexpr const char* kEmbeddedKey = "optstate";

Header read_header(const Input& file);

/// Checks the checksum that covers them, if there are any.
Labels read_labels(const Input& file);

/// Reads the header and the manifest, and no tensor.
Document read_native(const std::shared_ptr<Input>& file);

/// A document laid out as a file. It shares the document's tensors.
class NativeImage {
 public:
  explicit NativeImage(const Document& document, const Labels& labels = {});

  /// Both before any compression.
  std::uint64_t size() const { return header_.payload_offset() + payload_size(); }
  std::uint64_t payload_size() const { return header_.payload_size; }

  /// Copies the tensors to `memory`, of payload_size() bytes and aligned to a block. write() then
  /// reads only that, so the tensors are free to change.
  void detach_into(std::byte* memory, const WorkOptions& work);

  /// Durably and atomically. Returns the header, whose checksum stands for the whole file.
  Header replace(const Location& target, const WorkOptions& work) const;
  /// `memory` has size() bytes. It is never compressed.
  void write_into(std::byte* memory, const WorkOptions& work) const;

 private:
  Header write(Output& file, const WorkOptions& work) const;
  void visit_chunks(Bound bound, const WorkOptions& work, const ChunkSink& visit) const;
  /// Completes a front that has its table of chunks, and gives `header` its checksum.
  void seal(Header& header, std::span<std::byte> front) const;
  Header replace_packed(const Location& target, const WorkOptions& work) const;
  /// For each chunk, the size of the floats that fill most of it, or 1.
  static std::vector<std::uint8_t> float_widths(const Image& image);

  Header header_;
  std::string manifest_;
  Image payload_;
  HealthCheck health_;
  std::vector<std::uint8_t> widths_;
  const std::byte* detached_ = nullptr;
};

}  // namespace optstate::detail
