// As much of the zip format as checkpoints use: zip64, stored and deflated entries, CRCs.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "device/image.hpp"
#include "optstate/dict.hpp"
#include "storage/location.hpp"
#include "storage/payload.hpp"

namespace optstate::detail {

inline constexpr std::uint32_t kZipLocalMark = 0x04034B50;
inline constexpr std::uint32_t kZipCentralMark = 0x02014B50;
inline constexpr std::uint32_t kZipEndMark = 0x06054B50;
inline constexpr std::uint32_t kZipEnd64Mark = 0x06064B50;
inline constexpr std::uint32_t kZipLocatorMark = 0x07064B50;
inline constexpr std::uint32_t kZipSeeZip64 = 0xFFFFFFFF;
inline constexpr std::size_t kZipLocalHeaderBytes = 30;

/// Where each entry's bytes can be read. A stored entry lies in the zip itself; a deflated one is
/// inflated into a scratch file when it is first needed.
class ZipReader {
 public:
  struct Member {
    std::shared_ptr<Payload> payload;
    Block block;
  };

  /// `place` is the run of the file that holds the zip.
  ZipReader(const std::shared_ptr<Input>& file, const Block& place);

  const Dict<Member>& members() const { return members_; }

  /// A whole entry, with its CRC checked.
  std::string read(const std::string& name) const;

 private:
  Dict<Member> members_;
  std::uint64_t file_size_;
};

/// A file of one or more zips, laid out before it is written. It shares the entries' tensors.
class ZipImage {
 public:
  /// Appends a zip of stored entries, each aligned to 64 bytes as torch.save's are. Returns its
  /// place.
  Block add_zip(std::vector<std::pair<std::string, Extent>> entries);
  /// Durably and atomically.
  void replace(const Location& target, const WorkOptions& work);
  /// Where each tensor lies, with its CRC once the file has been written.
  const std::vector<Block>& tensors() const { return tensors_; }

 private:
  /// Ends the extent that `pending_` has gathered.
  void flush();

  Image image_;
  /// All that lies between two tensors shares an extent, since DCP has a zip for every value.
  std::string pending_;
  std::vector<Block> tensors_;
  /// For each tensor, where its header and its directory record hold its CRC.
  std::vector<std::array<std::uint64_t, 2>> crc_fields_;
};

}  // namespace optstate::detail
