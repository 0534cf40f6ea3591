// Schemas at run time, and the registry that finds one by kind.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "optstate/detail/access.hpp"
#include "optstate/detail/compiled.hpp"
#include "optstate/error.hpp"
#include "optstate/named_tensors.hpp"
#include "optstate/state_dict.hpp"

namespace optstate {

namespace detail {
struct SchemaRules;
struct SchemaHooks {
  /// Null if the rules are to be interpreted.
  void (*list_rules)(CompiledRules& rules) = nullptr;
  std::function<std::optional<std::string>(const at::Tensor& param, Record group, Record state)>
      predicate{};
  std::function<void(StateDict& state)> migrate{};
  /// Keeps the spec of a schema that was not compiled in.
  std::shared_ptr<const void> owner{};
  /// Steps that its interpreted rules may take in all; zero for no limit.
  std::int64_t work_limit = 0;
  /// It stands for a class that has no schema.
  bool is_stand_in = false;
};

template <class S>
SchemaHooks hooks_of() {
  using Traits = SchemaTraits<S>;
  SchemaHooks hooks{.list_rules = Compiled<S>::list_rules};
  if constexpr (requires { Traits::migrate; }) hooks.migrate = Traits::migrate;
  if constexpr (requires { Traits::predicate; }) {
    hooks.predicate = [](const at::Tensor& param, Record group, Record state) {
      return Traits::predicate(param, unflattened<S, typename S::Group>(group),
                               unflattened<S, typename S::State>(state));
    };
  }
  return hooks;
}
}  // namespace detail

/// An optimizer's layout and rules. Immutable, so any thread may use it. Get one from schema_of(),
/// find_schema() or load_schema(). Copies are cheap.
class Schema {
 public:
  std::string_view kind() const;
  std::int64_t version() const;

 private:
  friend struct detail::Access;
  // `spec` must outlive the schema.
  explicit Schema(const detail::SchemaSpec& spec, detail::SchemaHooks hooks = {});

  std::shared_ptr<const detail::SchemaRules> rules_;
};

/// The schema of a generated type, such as demo::lion::Lion.
template <class S>
const Schema& schema_of() {
  static_assert(
      detail::GeneratedSchema<S>,
      "optstate: this is not a schema; name the table that has the 'optimizer' attribute");
  if constexpr (detail::GeneratedSchema<S>) {
    static const Schema schema =
        detail::Access::make<Schema>(detail::SchemaTraits<S>::spec, detail::hooks_of<S>());
    return schema;
  } else {
    std::terminate();
  }
}

/// The shipped or registered schema of this kind. Throws Error if there is none.
const Schema& schema_of(std::string_view kind);

/// The same, or null. The registry is thread-safe.
const Schema* find_schema(std::string_view kind);

/// Makes find_schema() return `schema`, also in place of a shipped one of the same kind. Throws
/// Error if a different schema was already registered for that kind.
void register_schema(const Schema& schema);

/// The kinds that find_schema() knows, sorted.
std::vector<std::string> schema_kinds();

/// Returns every problem that would stop `state` from loading over these parameters. Parameters
/// that `state` does not mention are allowed, since an optimizer may train only some of them.
Problems validate(const StateDict& state, const Schema& schema,
                  const NamedTensors& named_parameters);

}  // namespace optstate
