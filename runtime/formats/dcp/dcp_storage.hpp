// A DCP directory's data files: whole torch.save zips, end to end.
#pragma once

#include <mutex>
#include <string>

#include "optstate/value.hpp"
#include "storage/location.hpp"
#include "storage/payload.hpp"

namespace optstate::detail {

struct DcpItem {
  std::string file;
  Block place;
  /// The descriptors of the extensions that it was written through.
  std::vector<std::string> transforms{};
};

/// Opens each file when it is first needed. Thread-safe.
class DcpStorage {
 public:
  explicit DcpStorage(const Location& directory) : directory_(directory.absolute()) {}

  /// Errors name the item's file, which must lie inside the directory.
  Value read(const DcpItem& item, std::uint64_t tensor_bytes = 0);

 private:
  Location directory_;
  std::shared_ptr<OpenFiles> pool_ = std::make_shared<OpenFiles>();
  std::mutex mutex_;
  Dict<std::shared_ptr<Input>> files_;
  std::shared_ptr<File> decompressed_;
};

}  // namespace optstate::detail
