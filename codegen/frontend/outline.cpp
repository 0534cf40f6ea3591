#include "frontend/outline.hpp"

#include <algorithm>
#include <cctype>

namespace optstate::codegen {
namespace {

bool is_word_character(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '.' || c == '-' ||
         c == '+';
}

std::size_t length_through(std::string_view text, std::string_view terminator) {
  const std::size_t found = text.find(terminator, 2);
  return found == std::string_view::npos ? text.size() : found + terminator.size();
}

std::size_t token_length(std::string_view text) {
  std::size_t n = 1;
  if (text[0] == '"' || text[0] == '\'') {
    while (n < text.size() && text[n] != text[0]) n += text[n] == '\\' ? 2 : 1;
    return std::min(n + 1, text.size());
  }
  while (is_word_character(text[0]) && n < text.size() && is_word_character(text[n])) ++n;
  return n;
}

class Outliner {
 public:
  Outliner(const Source& source, Outline& outline)
      : tokens_(scan_tokens(source)), outline_(outline) {}

  void run() {
    std::string prefix;
    while (!done()) {
      const std::string_view word = take().text;
      if (word == "namespace") {
        prefix = accept(";") ? "" : std::string(take().text) + ".";
      } else if (word == "table" || word == "struct") {
        read_fields(read_heading(prefix) + ".");
      } else if (word == "enum" || word == "union") {
        OutlinedItem& item = outline_.at(read_heading(prefix));
        item.is_enum = word == "enum";
        read_values(item);
      }
    }
  }

 private:
  bool done() const { return next_ >= tokens_.size(); }
  SchemaToken take() { return done() ? SchemaToken{} : tokens_[next_++]; }

  bool accept(std::string_view text) {
    if (done() || tokens_[next_].text != text) return false;
    ++next_;
    return true;
  }

  void read_attributes(OutlinedItem& item) {
    while (!done() && !accept(")")) {
      OutlinedAttribute& attribute = item.attributes.emplace_back(take(), SchemaToken{});
      if (accept(":")) attribute.value = take();
      accept(",");
    }
  }

  void read_values(OutlinedItem& item) {
    while (!done() && !accept("}")) {
      OutlinedItem& value = item.values.emplace_back();
      value.name = take();
      if (accept("=")) take();
      if (accept("(")) read_attributes(value);
      accept(",");
    }
  }

  void read_until(std::string_view stop, OutlinedItem& item) {
    while (!done() && !accept(stop)) {
      if (accept("=")) {
        item.has_default = true;
      } else if (accept("(")) {
        read_attributes(item);
      } else {
        take();
      }
    }
  }

  std::string read_heading(const std::string& prefix) {
    OutlinedItem item;
    item.name = take();
    read_until("{", item);
    std::string name = prefix + std::string(item.name.text);
    outline_.emplace(name, std::move(item));
    return name;
  }

  void read_fields(const std::string& prefix) {
    while (!done() && !accept("}")) {
      OutlinedItem item;
      item.name = take();
      accept(":");
      accept("[");
      item.type = take();
      read_until(";", item);
      outline_.emplace(prefix + std::string(item.name.text), item);
    }
  }

  std::vector<SchemaToken> tokens_;
  std::size_t next_ = 0;
  Outline& outline_;
};

}  // namespace

std::vector<SchemaToken> scan_tokens(const Source& source) {
  std::vector<SchemaToken> tokens;
  const std::string_view text = source.text;
  for (std::size_t at = 0; at < text.size();) {
    const std::string_view rest = text.substr(at);
    if (rest.starts_with("//")) {
      at += length_through(rest, "\n");
    } else if (rest.starts_with("/*")) {
      at += length_through(rest, "*/");
    } else if (std::isspace(static_cast<unsigned char>(rest[0])) != 0) {
      ++at;
    } else {
      tokens.push_back({rest.substr(0, token_length(rest)), {&source, at}});
      at += tokens.back().text.size();
    }
  }
  return tokens;
}

std::string with_strings_on_one_line(const Source& source) {
  std::string text = source.text;
  const std::vector<SchemaToken> tokens = scan_tokens(source);
  for (std::size_t i = 0; i + 1 < tokens.size(); ++i) {
    // What follows a string that lacks its closing quote is left for the parser to report.
    if (tokens[i + 1].text != "," && tokens[i + 1].text != ")") continue;
    char* const first = &text[tokens[i].at.offset];
    std::replace_if(
        first, first + tokens[i].text.size(),
        [](char c) { return c == '\n' || c == '\r' || c == '\t'; }, ' ');
  }
  return text;
}

void add_to_outline(const Source& source, Outline& outline) { Outliner(source, outline).run(); }

}  // namespace optstate::codegen
