// Users' text on its way to a terminal or into a comment.
#pragma once

#include <string>
#include <string_view>

namespace optstate::expression {

bool is_utf8(std::string_view text);

/// Spells out as `\xNN` the bytes that are not UTF-8, and control characters other than `kept`.
std::string escaped(std::string_view text, std::string_view kept = {});

}  // namespace optstate::expression
