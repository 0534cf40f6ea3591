#pragma once

#include <cstdint>
#include <string_view>

#include "expression/expression.hpp"
#include "model/diagnostics.hpp"
#include "model/model.hpp"

namespace optstate::codegen {

enum class Type : std::uint8_t {
  unknown,  // After an error, or of a value that has no declared type. Fits everything.
  none,
  boolean,
  integer,
  real,
  string,
  shape,
  dtype,
  tensor,
  container,
  table,
  params,
  outer,
};

std::string_view describe(Type type);
bool fits(Type found, Type wanted);
/// Of a field, or of a list's items.
Type item_type_of(const Field& field);

/// What an expression can see. runtime/schema/interpreter.cpp resolves names in the same order.
struct Surroundings {
  const Optimizer* optimizer = nullptr;
  const Table* table = nullptr;
  const Field* field = nullptr;
  bool sees_all_siblings = false;  // Else only those declared earlier.
  bool sees_global = false;
  bool sees_group = false;
  bool sees_param = false;
  bool sees_deprecated = false;
  int lists = 0;  // How many lie around the rule.
};

/// Checks one attribute's expression, reporting at positions inside its quotes.
class ExpressionTypes {
 public:
  ExpressionTypes(const Surroundings& surroundings, const Attribute& rule, Diagnostics& diagnostics)
      : in_(surroundings), rule_(rule), diagnostics_(diagnostics) {}

  void require(const expression::Node& node, Type wanted);
  /// As require(), but allows `any`, wildcard dimensions and alternatives.
  void require_pattern(const expression::Node& node, Type wanted);

  /// A tensor's initial value: a number, or arithmetic on tensors.
  void require_fill(const expression::Node& node);

  struct Typed {
    Type type = Type::unknown;
    const Table* table = nullptr;
    const Enum* choices = nullptr;
    const Field* list = nullptr;  // Of a container.
    bool is_param = false;
  };
  Typed infer(const expression::Node& node);

 private:
  Typed fail(const expression::Node& node, std::string_view message);
  Typed name(const expression::Node& node);
  Typed attribute(const expression::Node& node);
  Typed subscript(const expression::Node& node);
  Typed call(const expression::Node& node);
  Typed method(const expression::Node& node);
  Typed membership(const expression::Node& node);
  Typed arithmetic(const expression::Node& node);
  Typed comparison(const expression::Node& node);
  Type as_number(const expression::Node& node, Type found);
  void dimensions(const expression::Node& list, bool allow_wildcards);

  Surroundings in_;
  const Attribute& rule_;
  Diagnostics& diagnostics_;
};

}  // namespace optstate::codegen
