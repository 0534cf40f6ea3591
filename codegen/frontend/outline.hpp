// Where things stand in a schema's text. FlatBuffers' parser keeps no positions, and cannot tell
// `x: long` from `x: long = 0`, so a scan of the tokens supplies both.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "model/model.hpp"

namespace optstate::codegen {

struct SchemaToken {
  std::string_view text;  // A string keeps its quotes.
  Location at;
};

struct OutlinedAttribute {
  SchemaToken name;
  SchemaToken value;  // Empty for a flag.
};

struct OutlinedItem {
  SchemaToken name;
  SchemaToken type;  // Of a field, without brackets.
  bool has_default = false;
  bool is_enum = false;
  std::vector<OutlinedAttribute> attributes;
  std::vector<OutlinedItem> values;  // Of an enum.
};

/// Items by qualified name: `demo.Group` and `demo.Group.lr`.
using Outline = std::map<std::string, OutlinedItem, std::less<>>;

std::vector<SchemaToken> scan_tokens(const Source& source);

/// The text as FlatBuffers' parser takes it, which knows no rule that spans lines. Offsets stay.
std::string with_strings_on_one_line(const Source& source);

/// Adds the file's tables, enums and fields. Tolerates any text; the parser judges the syntax.
void add_to_outline(const Source& source, Outline& outline);

}  // namespace optstate::codegen
