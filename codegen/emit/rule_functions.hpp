// Each rule of an optimizer as a C++ function, emitted once for all its uses.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "emit/expression.hpp"
#include "model/model.hpp"

namespace optstate::codegen {

class RuleFunctions {
 public:
  explicit RuleFunctions(const Optimizer& optimizer);

  /// Every table that the optimizer uses, each after those inside it.
  const std::vector<const Table*>& tables() const { return tables_; }
  /// As the generated code spells it.
  std::string type_of(const Table& table) const;
  /// Whether any rule of a table reads `params`, or the parameter's name.
  const detail::Reads& reads() const { return reads_; }

  const std::string& definitions() const { return definitions_; }
  /// The statements that hand them to the library.
  const std::string& listing() const { return listing_; }

  /// For code in which `self` is the field's table, and the variable `in` its Surroundings.
  std::string call(const Field& field, std::string_view attribute,
                   std::string_view in = "in") const;
  bool computes_tensor(const Field& field) const {
    return functions_.at({&field, "init"}).reads.data;
  }

 private:
  struct Function {
    std::string name;
    detail::Reads reads;
  };

  /// `listed` is the start of the call that hands it to the library.
  Function add_rule(const Table& table, const Field& field, std::string_view attribute,
                    const std::string& listed);
  /// For the body of `function`, which may call these lets.
  ExpressionEmitter emitter_for(const Table& table, const Function& function,
                                std::span<const Field> lets);
  std::optional<Code> call_let(const Table& table, std::span<const Field> lets,
                               const expression::Node& part);
  /// Returns the call.
  Code define_part(const Table& table, const Function& function, const Code& value,
                   std::string_view prefix);
  void define(const Table& table, const Function& function, std::string_view result,
              const std::string& value, std::string_view prefix);
  void add_comment(const Table& table, const Field& field, std::string_view attribute);
  std::string new_name(std::string wanted);
  std::string parameters(const Table& table, const detail::Reads& reads,
                         std::string_view prefix) const;

  const Optimizer& optimizer_;
  std::vector<const Table*> tables_;
  std::map<std::pair<const Field*, std::string_view>, Function> functions_;
  std::map<const Field*, std::optional<Code>> lets_;
  std::set<std::string> names_;
  std::string definitions_;
  std::string listing_;
  detail::Reads reads_;
};

/// The table, if any, and those inside it, each once and after those inside it.
void add_tables(const Table* table, std::vector<const Table*>& tables);

/// A static member function, whose `body` has whole lines. It may leave parameters unused.
std::string state_function(std::string_view result, std::string_view name, std::string_view self,
                           const std::string& body);

/// `head` and `statement`, on one line if they fit.
std::string if_statement(const std::string& indent, const std::string& head,
                         const std::string& statement);

}  // namespace optstate::codegen
