// The types of functions and methods.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "frontend/expression_types.hpp"

namespace optstate::codegen {
namespace {

struct Signature {
  std::string_view name;
  Type argument;
  Type result;  // Unknown where it is the argument's.
};

constexpr auto kSignatures = std::to_array<Signature>({
    {"abs", Type::real, Type::unknown},
    {"argmax", Type::shape, Type::integer},
    {"ceil", Type::real, Type::integer},
    {"floor", Type::real, Type::integer},
    {"int", Type::real, Type::integer},
    {"len", Type::container, Type::integer},
    {"log2", Type::real, Type::real},
    {"max", Type::shape, Type::integer},
    {"merged", Type::shape, Type::shape},
    {"min", Type::shape, Type::integer},
    {"prod", Type::shape, Type::integer},
    {"real", Type::dtype, Type::dtype},
    {"round", Type::real, Type::integer},
    {"sqrt", Type::real, Type::real},
    {"sum", Type::shape, Type::integer},
});

}  // namespace

ExpressionTypes::Typed ExpressionTypes::call(const expression::Node& node) {
  const std::string& function = node.text;
  const auto* const signature = std::ranges::find(kSignatures, function, &Signature::name);
  if (signature == kSignatures.end()) {
    std::vector<std::string> names;
    names.reserve(kSignatures.size());
    for (const Signature& known : kSignatures) names.emplace_back(known.name);
    return fail(node,
                fmt::format("unknown function '{}'{}", function, did_you_mean(function, names)));
  }
  const bool is_extreme = function == "min" || function == "max";
  if (is_extreme && node.children.size() >= 2) return arithmetic(node);
  if (node.children.size() != (function == "merged" ? 2 : 1)) {
    return fail(node, fmt::format("'{}' takes {}", function,
                                  function == "merged" ? "a shape and a limit"
                                  : is_extreme         ? "a shape, or two or more numbers"
                                                       : "one value"));
  }
  const expression::Node& argument = node.children[0];
  if (function == "merged") require(node.children[1], Type::integer);
  if (signature->argument == Type::shape || signature->argument == Type::dtype) {
    require(argument, signature->argument);
    return {signature->result};
  }
  const Type found = infer(argument).type;
  if (function == "len") {
    if (!fits(found, Type::container) && found != Type::shape)
      fail(argument, fmt::format("expected a list or a shape, found {}", describe(found)));
    return {Type::integer};
  }
  const Type number =
      function == "int" && found == Type::boolean ? found : as_number(argument, found);
  return {signature->result == Type::unknown ? number : signature->result};
}

ExpressionTypes::Typed ExpressionTypes::method(const expression::Node& node) {
  const std::string& name = node.text;
  if ((name == "startswith" || name == "endswith") && node.children.size() == 2) {
    for (const expression::Node& child : node.children) require(child, Type::string);
    return {Type::boolean};
  }
  if (name == "size")
    return fail(node, node.children.size() > 1 ? "write .shape[i] in place of .size(i)"
                                               : "write .shape in place of .size()");
  if (name == "dim" || name == "ndimension" || name == "ndim")
    return fail(node, fmt::format("write .ndim in place of .{}()", name));
  if (name == "numel" || name == "nelement")
    return fail(node, fmt::format("write .numel in place of .{}()", name));
  return fail(node, "the only methods are a string's .startswith(text) and .endswith(text)");
}

ExpressionTypes::Typed ExpressionTypes::membership(const expression::Node& node) {
  const Typed among = infer(node.children[1]);
  // With no comma, `x in (2)` is a comparison.
  Type item = among.type == Type::shape || among.type == Type::integer ? Type::real : among.type;
  if (among.list != nullptr && among.list->container == Container::list)
    item = item_type_of(*among.list);
  if (item >= Type::tensor)
    return fail(node, "'in' takes a string, a shape or a list of plain values");
  require(node.children[0], item);
  return {Type::boolean};
}

}  // namespace optstate::codegen
