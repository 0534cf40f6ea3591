#include "optstate/save_load.hpp"

#include "libtorch/keyed_optimizer.hpp"

namespace optstate {

using detail::members_of;
using detail::Selection;

SaveReport save(const std::filesystem::path& path, const Keyed& optimizer,
                const SaveOptions& options) {
  return detail::save_file(path, members_of(optimizer), options);
}

SaveReport save(const std::filesystem::path& path, const Combined& optimizers,
                const SaveOptions& options) {
  return detail::save_file(path, members_of(optimizers), options);
}

SaveHandle save_async(const std::filesystem::path& path, const Keyed& optimizer,
                      const SaveOptions& options) {
  return detail::save_file_async(path, members_of(optimizer), options);
}

SaveHandle save_async(const std::filesystem::path& path, const Combined& optimizers,
                      const SaveOptions& options) {
  return detail::save_file_async(path, members_of(optimizers), options);
}

LoadReport load(const std::filesystem::path& path, Keyed& optimizer, const LoadOptions& options) {
  return detail::load_file(path, members_of(optimizer), Selection::lone_optimizer, options);
}

LoadReport load(const std::filesystem::path& path, Combined& optimizers,
                const LoadOptions& options) {
  return detail::load_file(path, members_of(optimizers), Selection::all_entries, options);
}

}  // namespace optstate
