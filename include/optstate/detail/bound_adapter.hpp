// The adapter behind bind(): it pairs a schema's Hana field table with a class's members.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "optstate/detail/adapter.hpp"
#include "optstate/detail/record.hpp"

namespace optstate::detail {

enum class Part : std::uint8_t { group, state, global };

struct Requirement {
  std::string condition;
};

/// Calling it gets the value, as calling any other reach does.
template <class Get, class Set>
struct Accessors {
  template <class Host>
  auto operator()(Host& host) const -> std::invoke_result_t<const Get&, Host&> {
    return std::invoke(get, host);
  }

  Get get;
  Set set;
};

/// Runs a setter, and throws an Error that names the field in place of what it throws.
void run_setter(std::string_view field, const std::function<void()>& setter);

template <Part LinkPart, Name FieldName, class Reach>
struct Link {
  static constexpr Part part = LinkPart;
  static constexpr auto literal = FieldName;
  Reach reach;
};

template <class S, Part P>
using TableOf =
    std::conditional_t<P == Part::group, typename S::Group,
                       std::conditional_t<P == Part::state, typename S::State, typename S::Global>>;

/// Whether a member of type `Host` can hold a field of type `Declared`.
template <class Host, class Declared>
constexpr bool can_hold() {
  if constexpr (std::same_as<Host, Declared>) {
    return true;
  } else if constexpr (Optional<Declared>) {
    return can_hold<Host, typename Declared::value_type>();
  } else if constexpr (Optional<Host>) {
    return can_hold<typename Host::value_type, Declared>();
  } else if constexpr (Sequence<Host> && Sequence<Declared>) {
    return can_hold<typename Host::value_type, typename Declared::value_type>();
  } else if constexpr (MapLike<Host> && MapLike<Declared>) {
    return can_hold<typename Host::mapped_type, typename Declared::mapped_type>();
  } else {
    return (std::floating_point<Host> && std::same_as<Declared, double>) ||
           (std::integral<Host> && !std::same_as<Host, bool> &&
            std::same_as<Declared, std::int64_t>) ||
           (std::same_as<Host, std::string> && GeneratedEnum<Declared>);
  }
}

template <class Reach, class Host>
concept ReachesInto =
    std::is_lvalue_reference_v<std::invoke_result_t<const Reach&, Host&>> &&
    !std::is_const_v<std::remove_reference_t<std::invoke_result_t<const Reach&, Host&>>>;

template <class Reach, class Host>
using Reached = std::remove_cvref_t<std::invoke_result_t<const Reach&, Host&>>;

template <class Reach, class Host>
concept HasSetter = std::invocable<const decltype(Reach::set)&, Host&, Reached<Reach, Host>>;

// The compiler's note on each of these shows the field's name.
template <Name FieldName, bool Holds>
constexpr void check_bound() {
  static_assert(Holds,
                "optstate: a schema field is not bound; add bind_option, bind_state or "
                "bind_global for the field named above");
}
template <Name FieldName, bool Holds>
constexpr void check_type() {
  static_assert(Holds,
                "optstate: the field named above must be bound to a writable reference, or to a "
                "getter and a setter, of a type that can hold it");
}
template <Name FieldName, bool Holds>
constexpr void check_declared() {
  static_assert(Holds, "optstate: the schema has no such field, or it is bound twice");
}

template <class S, class OptimizerClass, class HostOptions, class HostState, class... Links>
class BoundAdapter final : public Adapter {
 public:
  explicit BoundAdapter(Links... links) : links_(std::move(links)...) {
    (check_declared<Links::literal, is_declared_once<Links>()>(), ...);
    static_assert(!TableTraits<typename S::State>::spec.open,
                  "optstate: a hand-written class has no place for an open table's keys");
  }

  const Schema& schema() const override { return schema_of<S>(); }

  bool accepts(const torch::optim::Optimizer& optimizer) const override {
    return dynamic_cast<const OptimizerClass*>(&optimizer) != nullptr;
  }

  bool holds_option(std::string_view name) const override {
    bool held = false;
    for_each_bound<Part::group, HostOptions>(
        [&](std::string_view field, const auto&) { held = held || field == name; });
    return held;
  }

  std::string_view requirement(std::string_view name) const override {
    std::string_view condition;
    const auto consider = [&](const auto& link) {
      if constexpr (std::same_as<decltype(link.reach), Requirement>) {
        if (link.literal.view() == name) condition = link.reach.condition;
      }
    };
    std::apply([&](const auto&... links) { (consider(links), ...); }, links_);
    return condition;
  }

  void read_options(const Options& options, Record& out) const override {
    read<Part::group>(exactly<HostOptions>(options), out);
  }
  void read_state(const State& state, Record& out) const override {
    read<Part::state>(exactly<HostState>(state), out);
  }
  void read_global(const torch::optim::Optimizer& optimizer, Record& out) const override {
    read<Part::global>(const_cast<OptimizerClass&>(dynamic_cast<const OptimizerClass&>(optimizer)),
                       out);
  }

  Commit stage_options(Options& live, Record& record) const override {
    return stage<Part::group>(exactly<HostOptions>(live), record);
  }
  Commit stage_global(torch::optim::Optimizer& live, Record& record) const override {
    return stage<Part::global>(dynamic_cast<OptimizerClass&>(live), record);
  }
  std::unique_ptr<State> make_state(Record& record) const override {
    auto state = std::make_unique<HostState>();
    for_each_bound<Part::state, HostState>([&]<class Reach>(auto name, const Reach& reach) {
      if constexpr (HasSetter<Reach, HostState>) {
        Reached<Reach, HostState> value = reach(*state);
        record.take(name, value);
        run_setter(name, [&] { std::invoke(reach.set, *state, std::move(value)); });
      } else {
        record.take(name, std::invoke(reach, *state));
      }
    });
    return state;
  }

 private:
  template <Part P>
  static constexpr std::size_t link_index(std::string_view name) {
    std::size_t index = 0;
    static_cast<void>(
        ((Links::part == P && Links::literal.view() == name ? true : (++index, false)) || ...));
    static_cast<void>(name);
    return index;
  }

  template <class L>
  static constexpr bool is_declared_once() {
    bool declared = false;
    for (const FieldSpec& spec : TableTraits<TableOf<S, L::part>>::rules) {
      declared = declared || spec.name == L::literal.view();
    }
    return declared &&
           ((Links::part == L::part && Links::literal.view() == L::literal.view()) + ...) == 1;
  }

  template <Part P, class Host, class Function>
  void for_each_bound(Function function) const {
    for_each_field<TableOf<S, P>>([&]<class F>(F field) {
      const auto use = [&]<class Reach>(const Reach& reach) {
        if constexpr (HasSetter<Reach, Host> ||
                      (ReachesInto<Reach, Host> && !requires { reach.set; })) {
          using Member = Reached<Reach, Host>;
          check_type<F::literal, can_hold<Member, typename F::Type>()>();
          if constexpr (can_hold<Member, typename F::Type>()) function(F::name, reach);
        } else {
          check_type<F::literal, std::same_as<Reach, Requirement>>();
        }
      };
      constexpr std::size_t kIndex = link_index<P>(F::name);
      if constexpr (kIndex < sizeof...(Links)) {
        use(std::get<kIndex>(links_).reach);
      } else if constexpr (ReachesInto<decltype(field.probe), Host>) {
        use(field.probe);
      } else {
        check_bound<F::literal, spec_of<TableOf<S, P>>(F::name).hint ||
                                    spec_of<TableOf<S, P>>(F::name).deprecated>();
      }
    });
  }

  template <Part P, class Host>
  void read(Host& host, Record& out) const {
    for_each_bound<P, Host>(
        [&](std::string_view name, const auto& reach) { out.put(name, std::invoke(reach, host)); });
  }

  // A commit must not throw. An optimizer cannot be copied, as its options can.
  template <Part P, class Host, class Reach>
  static void try_setter(Host& host, const Reach& reach, Reached<Reach, Host> value) {
    if constexpr (P == Part::group && std::copy_constructible<Host>) {
      Host copy = host;
      std::invoke(reach.set, copy, std::move(value));
    } else {
      Reached<Reach, Host> before = reach(host);
      std::invoke(reach.set, host, std::move(value));
      std::invoke(reach.set, host, std::move(before));
    }
  }

  // Member by member, so that what the schema does not name stays as it is.
  template <Part P, class Host>
  Commit stage(Host& host, Record& record) const {
    std::vector<Commit> commits;
    for_each_bound<P, Host>([&]<class Reach>(std::string_view name, const Reach& reach) {
      Reached<Reach, Host> value = std::invoke(reach, host);
      record.take(name, value);
      if constexpr (HasSetter<Reach, Host>) {
        run_setter(name, [&] { try_setter<P>(host, reach, value); });
        commits.push_back([&host, set = reach.set, value]() mutable {
          std::invoke(std::as_const(set), host, std::move(value));
        });
      } else {
        commits.push_back(assignment(std::invoke(reach, host), std::move(value)));
      }
    });
    return [all = std::move(commits)] {
      for (const Commit& commit : all) commit();
    };
  }

  std::tuple<Links...> links_;
};

}  // namespace optstate::detail
