#pragma once

#include <deque>
#include <string>
#include <vector>

#include "model/model.hpp"

namespace optstate::codegen {

/// Lowers the model to the tables that the runtime interprets. What it returns points into this
/// object and into the model.
class Specs {
 public:
  detail::FieldSpec of(const Field& field);
  detail::SchemaSpec of(const Optimizer& optimizer);

 private:
  const detail::TableSpec* of(const Table* table);
  std::span<const detail::FieldSpec> of(const std::vector<Field>& fields);

  std::deque<std::string> texts_;
  std::deque<std::vector<detail::FieldSpec>> field_lists_;
  std::deque<detail::TableSpec> tables_;
};

}  // namespace optstate::codegen
