// How a schema's names, types and values are spelt in C++.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "model/model.hpp"

namespace optstate::codegen {

/// `name`, with underscores appended if C++ reserves it.
std::string identifier(const std::string& name);

/// As identifier(), kept distinct from the other names of its scope.
std::string member_name(const Field& field, const std::vector<Field>& siblings);
std::string enumerator_name(const std::string& value, const Enum& owner);

std::string namespace_name(const std::vector<std::string>& scope);
std::string type_name(const TypeDeclaration& type);
std::string qualified_name(const TypeDeclaration& type);

/// The member's type; that without the layers for None and absent; and that of one of its items.
std::string cpp_type(const Field& field);
std::string contents_type(const Field& field);
std::string item_type(const Field& field);
/// Of an item that is not missing.
std::string value_type(const Field& field);
/// Whether the member has a value that stands for None or absent.
bool can_be_empty(const Field& field);

/// What follows a member's name: ` = 0.1` or `{}`.
std::string initializer(const Field& field);

std::string real_literal(double value);
std::string string_literal(std::string_view text);

}  // namespace optstate::codegen
