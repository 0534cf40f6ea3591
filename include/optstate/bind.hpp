// Binds an existing, hand-written optimizer to a schema without editing it.
#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include "optstate/detail/access.hpp"
#include "optstate/detail/bound_adapter.hpp"

namespace optstate {

/// How to reach a schema's fields in one optimizer class. Opaque and cheap to copy; pass it to
/// keyed().
class Binding {
 private:
  friend struct detail::Access;
  explicit Binding(std::shared_ptr<const detail::Adapter> adapter) : adapter_(std::move(adapter)) {}

  std::shared_ptr<const detail::Adapter> adapter_;
};

/// These tell bind() where the class keeps an option, a parameter's state field, or a field of the
/// optimizer-wide state. `reach` is a pointer to a member, or a callable that takes the object and
/// returns a reference into it.
template <detail::Name FieldName, class Reach>
auto bind_option(Reach reach) {
  return detail::Link<detail::Part::group, FieldName, Reach>{std::move(reach)};
}
template <detail::Name FieldName, class Reach>
auto bind_state(Reach reach) {
  return detail::Link<detail::Part::state, FieldName, Reach>{std::move(reach)};
}
template <detail::Name FieldName, class Reach>
auto bind_global(Reach reach) {
  return detail::Link<detail::Part::global, FieldName, Reach>{std::move(reach)};
}

/// For a field that the class gives no reference to. Each is a pointer to a method or a callable:
/// `get(object)` and `set(object, value)`. A load first tries `set` out, and is refused if that
/// throws. For optimizer-wide state, the trial sets the live value and then puts it back.
template <detail::Name FieldName, class Get, class Set>
auto bind_option(Get get, Set set) {
  return bind_option<FieldName>(detail::Accessors<Get, Set>{std::move(get), std::move(set)});
}
template <detail::Name FieldName, class Get, class Set>
auto bind_state(Get get, Set set) {
  return bind_state<FieldName>(detail::Accessors<Get, Set>{std::move(get), std::move(set)});
}
template <detail::Name FieldName, class Get, class Set>
auto bind_global(Get get, Set set) {
  return bind_global<FieldName>(detail::Accessors<Get, Set>{std::move(get), std::move(set)});
}

/// Tells bind() that the class lacks an option, which must have a default in the schema. The Keyed
/// handle then keeps the option's value, and refuses a load unless `condition` holds, as in
/// "weight_decay == 0".
template <detail::Name FieldName>
auto require_option(std::string_view condition) {
  return detail::Link<detail::Part::group, FieldName, detail::Requirement>{
      {std::string(condition)}};
}

/// Binds a class to the schema `S`. It finds a field if `Options`, `State` or `OptimizerClass` has
/// a public member or a TORCH_ARG of that name. For every other field, unless it is a `hint`, pass
/// the result of one of the functions above.
template <class S, class OptimizerClass, class Options, class State, class... Links>
Binding bind(Links... links) {
  static_assert(detail::GeneratedSchema<S>, "optstate: bind's first type must be a schema");
  constexpr bool kClassesFit = std::derived_from<OptimizerClass, torch::optim::Optimizer> &&
                               std::derived_from<Options, torch::optim::OptimizerOptions> &&
                               std::derived_from<State, torch::optim::OptimizerParamState> &&
                               std::default_initializable<State>;
  static_assert(kClassesFit,
                "optstate: write bind<Schema, Optimizer, Options, ParamState>, with a "
                "default-constructible ParamState");
  if constexpr (detail::GeneratedSchema<S> && kClassesFit) {
    using Adapter = detail::BoundAdapter<S, OptimizerClass, Options, State, Links...>;
    return detail::Access::make<Binding>(std::make_shared<Adapter>(std::move(links)...));
  } else {
    return detail::Access::make<Binding>(nullptr);
  }
}

}  // namespace optstate
