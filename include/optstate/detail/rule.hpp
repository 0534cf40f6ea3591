// The interface between the library and a schema's rules. Generated code implements it for a
// compiled-in schema, and the interpreter for any other.
#pragma once

#include <any>
#include <functional>
#include <variant>
#include <vector>

#include "optstate/detail/operand.hpp"
#include "optstate/detail/record.hpp"

namespace optstate::detail {

/// A record that rules read. Its slots may be filled meanwhile, but not changed.
class Seen {
 public:
  explicit Seen(const Record& record) : record_(&record) {}

  const Record& record() const { return *record_; }

  /// As its generated struct, in which at least `slots` are set. Tensors have no data there.
  template <class Table>
  const Table& typed(const std::vector<std::size_t>& slots) const {
    if (!typed_.has_value()) typed_.emplace<Table>();
    Table& table = *std::any_cast<Table>(&typed_);
    std::size_t slot = 0;
    for_each_field<Table>([&](auto field) {
      if (std::optional<Value> value; is_new(slot++, slots, value))
        decode_field(value ? &*value : nullptr, table.*field.member);
    });
    return table;
  }

 private:
  bool is_new(std::size_t slot, const std::vector<std::size_t>& wanted,
              std::optional<Value>& value) const;

  const Record* record_;
  mutable std::any typed_;
  mutable std::vector<bool> is_typed_;
};

/// What the names in a rule stand for. All is borrowed, and whatever the rule reads is there.
struct Scope {
  const Seen* self = nullptr;
  const Seen* group = nullptr;
  const Seen* global = nullptr;
  const TensorInfo* param = nullptr;
  Totals params{};
  std::int64_t index = 0;
  std::int64_t outer = 0;
  const std::string* name = nullptr;
  const rule::NewTensor* made = nullptr;
  const Reads* reads = nullptr;

  // clang-format off
  template <class Table> const Table& self_as() const { return self->typed<Table>(reads->self); }
  template <class Table> const Table& group_as() const { return group->typed<Table>(reads->group); }
  template <class Table> const Table& global_as() const { return global->typed<Table>(reads->global); }
  // clang-format on
};

/// Shapes for `shape`, Dtypes for `dtype`, and otherwise a scalar, or the tensor of an `init`.
using Answer = std::variant<Value, rule::Shapes, rule::Dtypes>;

struct Formula {
  Reads reads;
  /// Throws rule::Undefined.
  std::function<Answer(const Scope&)> answer;
};

class RuleSource {
 public:
  virtual ~RuleSource() = default;
  /// The field has this attribute.
  virtual Formula formula(const TableSpec& table, std::size_t slot, Attribute attribute) const = 0;
  /// The schema has a `check` on its parameters.
  virtual Formula check() const = 0;
  /// The field has a default, and is no map.
  virtual Value fallback(const TableSpec& table, std::size_t slot) const = 0;
};

/// The rules that a generated header lists.
class CompiledRules final : public RuleSource {
 public:
  using Function = Answer (*)(const Scope&);

  template <class Table>
  void add(std::size_t slot, Attribute attribute, Reads reads, Function function) {
    rules_.push_back({&TableTraits<Table>::spec, slot, attribute, std::move(reads), function});
  }
  void add_check(Reads reads, Function function) { check_ = {std::move(reads), function}; }
  template <class Table>
  void add_defaults() {
    defaults_.emplace_back(&TableTraits<Table>::spec, encode_table(Table()));
  }

  Formula formula(const TableSpec& table, std::size_t slot, Attribute attribute) const override;
  Formula check() const override { return check_; }
  Value fallback(const TableSpec& table, std::size_t slot) const override;

 private:
  struct Listed {
    const TableSpec* table;
    std::size_t slot;
    Attribute attribute;
    Reads reads;
    Function function;
  };

  std::vector<Listed> rules_;
  Formula check_;
  std::vector<std::pair<const TableSpec*, Map>> defaults_;
};

}  // namespace optstate::detail
