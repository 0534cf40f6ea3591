#include <cmath>
#include <mutex>

#include "optstate/saver.hpp"
#include "state/failure.hpp"

namespace optstate {

at::Tensor Saver<at::Generator>::save(const at::Generator& generator) {
  if (!generator.defined())
    detail::fail(Code::usage, "is an undefined at::Generator; create it first");
  at::Generator handle = generator;
  const std::scoped_lock lock(handle.mutex());
  return handle.get_state();
}

std::function<void()> Saver<at::Generator>::load(at::Generator& generator,
                                                 const at::Tensor& saved) {
  generator.clone().set_state(saved);  // Throws now what the real one would throw later.
  return [&generator, saved] {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(saved);
  };
}

Value detail::StandardSaver<std::filesystem::path>::save(const std::filesystem::path& path) {
  return is_utf8(path.native()) ? Value(path.native()) : Value(Bytes{path.native()});
}

std::function<void()> detail::StandardSaver<std::filesystem::path>::load(
    std::filesystem::path& path, const Value& saved) {
  std::filesystem::path restored =
      saved.is<Bytes>() ? saved.as<Bytes>().data : saved.as<std::string>();
  return [&path, restored = std::move(restored)]() mutable { path.swap(restored); };
}

Value detail::count_in(const SavedDuration& saved, std::int64_t numerator,
                       std::int64_t denominator) {
  if (saved.unit == std::array{numerator, denominator}) return saved.count;
  if (saved.unit[0] <= 0 || saved.unit[1] <= 0) fail(Code::bad_value, "has no positive unit");
  const auto* const whole = saved.count.get_if<std::int64_t>();
  const long double count = (whole ? static_cast<long double>(*whole) : to_real(saved.count)) *
                            saved.unit[0] * denominator / saved.unit[1] / numerator;
  if (std::trunc(count) == count && std::abs(count) < 0x1p63L)
    return static_cast<std::int64_t>(count);
  return static_cast<double>(count);
}

}  // namespace optstate
