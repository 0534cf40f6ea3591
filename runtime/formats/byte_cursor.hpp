// Little-endian fields, read with bounds checks and written.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "state/failure.hpp"
#include "storage/checksum.hpp"

namespace optstate::detail {

class ByteCursor {
 public:
  /// `what` names the structure in errors.
  ByteCursor(std::string_view bytes, const char* what) : rest_(bytes), what_(what) {}

  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) fail(Code::damaged, what_, " is truncated or damaged");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class T>
  T read() {
    T number;
    take(sizeof number).copy(reinterpret_cast<char*>(&number), sizeof number);
    return number;
  }

  std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
  const char* what_;
};

template <class T>
void append_number(std::string& bytes, auto number) {
  const auto field = static_cast<T>(number);
  bytes.append(reinterpret_cast<const char*>(&field), sizeof field);
}

inline std::uint32_t crc32_of(std::string_view bytes) {
  return static_cast<std::uint32_t>(checksum_of(Checksum::crc32, std::as_bytes(std::span(bytes))));
}

}  // namespace optstate::detail
