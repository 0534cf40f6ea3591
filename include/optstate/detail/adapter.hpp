#pragma once

#include <torch/optim/optimizer.h>

#include <functional>
#include <memory>
#include <string_view>
#include <typeinfo>

#include "optstate/detail/lifetime.hpp"
#include "optstate/schema.hpp"

namespace optstate::detail {

struct Access;

/// The last step of a load. It allocates nothing and cannot throw.
using Commit = std::function<void()>;

/// Moves records in and out of one optimizer class. Stateless.
class Adapter {
 public:
  using Options = torch::optim::OptimizerOptions;
  using State = torch::optim::OptimizerParamState;

  virtual ~Adapter() = default;

  virtual const Schema& schema() const = 0;
  virtual bool accepts(const torch::optim::Optimizer& optimizer) const = 0;
  /// Whether step() creates a field whose condition has just become true.
  virtual bool creates_missing_fields() const { return false; }

  /// Whether the class has a place for the option. The Keyed handle keeps the others.
  virtual bool holds_option(std::string_view name) const = 0;
  /// For an option that it has no place for: a condition over the group under which the class
  /// still does the right thing, or empty if it always does.
  virtual std::string_view requirement(std::string_view name) const = 0;

  /// Each fills an empty record.
  virtual void read_options(const Options& options, Record& out) const = 0;
  virtual void read_state(const State& state, Record& out) const = 0;
  virtual void read_global(const torch::optim::Optimizer& optimizer, Record& out) const = 0;

  /// These use up the record's values, change nothing yet, and throw Error for a value that the
  /// class cannot hold.
  virtual Commit stage_options(Options& live, Record& record) const = 0;
  virtual std::unique_ptr<State> make_state(Record& record) const = 0;
  virtual Commit stage_global(torch::optim::Optimizer& live, Record& record) const = 0;
};

[[noreturn]] void throw_wrong_class(const std::type_info& found, const std::type_info& wanted);

/// The exact class only, since a subclass may hold more.
template <class Wanted, class Base>
Wanted& exactly(const Base& object) {
  if (typeid(object) != typeid(Wanted)) throw_wrong_class(typeid(object), typeid(Wanted));
  return const_cast<Wanted&>(static_cast<const Wanted&>(object));
}

template <class T>
Commit assignment(T& live, T value) {
  return [&live, staged = std::make_shared<T>(std::move(value))] {
    using std::swap;
    swap(live, *staged);
  };
}

/// A base of each optimizer that brings its own adapter.
class CarriesSchema {
 public:
  virtual ~CarriesSchema() = default;
  virtual std::shared_ptr<const Adapter> adapter() const = 0;
  /// Runs the class's own code on a parameter's new state.
  virtual void initialize_state(const at::Tensor& param, std::size_t group,
                                Adapter::State& state) = 0;

 private:
  friend struct Access;
  Lifetime lifetime_;
};

}  // namespace optstate::detail
