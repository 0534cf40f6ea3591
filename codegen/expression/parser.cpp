#include <algorithm>
#include <charconv>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <optional>
#include <utility>

#include "expression/expression.hpp"
#include "expression/lexer.hpp"

namespace optstate::expression {
namespace {

constexpr std::size_t kMaxTokens = 1024;
constexpr std::size_t kMaxCopiedNodes = 2048;  // Rewriting chains copies operands.
constexpr int kMaxDepth = 32;

std::size_t node_count(const Node& node) {
  std::size_t count = 1;
  for (const Node& child : node.children) count += node_count(child);
  return count;
}

template <class... Children>
Node branch(Op op, std::size_t offset, Children... children) {
  Node node{.op = op, .offset = offset};
  (node.children.push_back(std::move(children)), ...);
  return node;
}

Node number_node(const Token& token) {
  Node node{.op = Op::integer, .offset = token.offset};
  const char* const first = token.text.data();
  const char* const last = first + token.text.size();
  std::from_chars_result result{};
  if (token.text.find_first_of(".eE") == std::string_view::npos) {
    result = std::from_chars(first, last, node.integer);
    node.real = static_cast<double>(node.integer);
  } else {
    node.op = Op::real;
    result = std::from_chars(first, last, node.real);
  }
  if (result.ec != std::errc() || result.ptr != last) {
    throw SyntaxError(token.offset, "'" + std::string(token.text) + "' is not a 64-bit number");
  }
  return node;
}

Node string_node(const Token& token) {
  Node node{.op = Op::string, .offset = token.offset};
  for (std::size_t i = 1; i + 1 < token.text.size(); ++i) {
    if (token.text[i] == '\\') ++i;
    node.text += token.text[i];
  }
  return node;
}

Node word_node(const Token& token) {
  const std::string_view word = token.text;
  const auto leaf = [&](Op op, std::int64_t integer = 0, double real = 0) {
    return Node{.op = op, .offset = token.offset, .integer = integer, .real = real};
  };
  if (word == "None") return leaf(Op::none);
  if (word == "True" || word == "true") return leaf(Op::boolean, 1);
  if (word == "False" || word == "false") return leaf(Op::boolean);
  if (word == "inf") return leaf(Op::real, 0, std::numeric_limits<double>::infinity());
  if (word == "nan") return leaf(Op::real, 0, std::numeric_limits<double>::quiet_NaN());
  if (word == "_" || word == "any") return leaf(Op::wildcard);
  return {.op = Op::name, .offset = token.offset, .text = std::string(word)};
}

// Recursive descent with Python's precedence.
class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(tokenize(source)) {
    if (tokens_.size() > kMaxTokens) throw SyntaxError(0, "this expression is too long");
  }

  Node whole() {
    Node node = expression();
    if (peek().kind != Token::Kind::end) unexpected("the end of the expression");
    return node;
  }

 private:
  using Operators = std::initializer_list<std::pair<std::string_view, Op>>;

  const Token& peek() const { return tokens_[next_]; }

  bool accept(std::string_view text) {
    if (peek().text != text) return false;
    ++next_;
    return true;
  }

  std::optional<Op> accept_any(Operators operators) {
    for (const auto& [text, op] : operators) {
      if (accept(text)) return op;
    }
    return std::nullopt;
  }

  void expect(const std::string& text) {
    if (!accept(text)) unexpected("'" + text + "'");
  }

  [[noreturn]] void unexpected(const std::string& wanted) const {
    const bool at_end = peek().kind == Token::Kind::end;
    throw SyntaxError(peek().offset,
                      "expected " + wanted + ", found " +
                          (at_end ? "the end" : "'" + std::string(peek().text) + "'"));
  }

  Node copy_of(const Node& node) {
    copied_ += node_count(node);
    if (copied_ > kMaxCopiedNodes) throw SyntaxError(node.offset, "this expression is too long");
    return node;
  }

  Node left_to_right(Node (Parser::*operand)(), Operators operators) {
    Node left = (this->*operand)();
    while (const auto op = accept_any(operators)) {
      const std::size_t offset = tokens_[next_ - 1].offset;
      left = branch(*op, offset, std::move(left), (this->*operand)());
    }
    return left;
  }

  Node expression() {
    if (++depth_ > kMaxDepth) throw SyntaxError(peek().offset, "this expression nests too deeply");
    Node node = conditional();
    --depth_;
    return node;
  }

  Node conditional() {
    Node value = disjunction();
    const std::size_t offset = peek().offset;
    if (!accept("if")) return value;
    Node condition = disjunction();
    expect("else");
    return branch(Op::conditional, offset, std::move(value), std::move(condition), conditional());
  }

  Node disjunction() { return left_to_right(&Parser::conjunction, {{"or", Op::logical_or}}); }
  Node conjunction() { return left_to_right(&Parser::negation, {{"and", Op::logical_and}}); }

  Node negation() {
    const std::size_t offset = peek().offset;
    return accept("not") ? branch(Op::logical_not, offset, negation()) : comparison();
  }

  Node comparison() {
    Node left = alternatives();
    const std::size_t start = peek().offset;
    if (accept("in")) return membership(left);
    if (accept("not")) {
      expect("in");
      return branch(Op::logical_not, start, membership(left));
    }
    if (accept("is")) {
      const Op op = accept("not") ? Op::not_equal : Op::equal;
      expect("None");
      return branch(op, start, std::move(left), Node{.op = Op::none, .offset = start});
    }
    std::optional<Node> chain;
    while (const auto op = accept_any({{"<", Op::less},
                                       {"<=", Op::less_equal},
                                       {">", Op::greater},
                                       {">=", Op::greater_equal},
                                       {"==", Op::equal},
                                       {"!=", Op::not_equal}})) {
      const std::size_t offset = tokens_[next_ - 1].offset;
      Node right = alternatives();
      Node link = branch(*op, offset, std::move(left), copy_of(right));
      chain = chain ? branch(Op::logical_and, offset, std::move(*chain), std::move(link)) : link;
      left = std::move(right);
    }
    return chain ? std::move(*chain) : std::move(left);
  }

  Node membership(const Node& subject) {
    const std::size_t start = peek().offset;
    Node among = alternatives();
    if (among.op != Op::list || std::ranges::count(among.children, Op::splat, &Node::op) > 0)
      return branch(Op::is_in, start, subject, std::move(among));
    std::optional<Node> either;
    for (Node& item : among.children) {
      const std::size_t offset = item.offset;
      Node test = branch(Op::equal, offset, copy_of(subject), std::move(item));
      either = either ? branch(Op::logical_or, offset, std::move(*either), std::move(test)) : test;
    }
    if (!either) throw SyntaxError(start, "'in' needs at least one value");
    return std::move(*either);
  }

  Node alternatives() { return left_to_right(&Parser::sum, {{"|", Op::alternatives}}); }
  Node sum() { return left_to_right(&Parser::product, {{"+", Op::add}, {"-", Op::subtract}}); }

  Node product() {
    return left_to_right(
        &Parser::signed_term,
        {{"*", Op::multiply}, {"/", Op::divide}, {"//", Op::floor_divide}, {"%", Op::modulo}});
  }

  Node signed_term() {
    const std::size_t offset = peek().offset;
    if (!accept("-")) return power();
    Node operand = signed_term();
    if (operand.op != Op::integer && operand.op != Op::real) {
      return branch(Op::negate, offset, std::move(operand));
    }
    return {.op = operand.op, .offset = offset, .integer = -operand.integer, .real = -operand.real};
  }

  Node power() {
    Node base = postfix();
    const std::size_t offset = peek().offset;
    if (!accept("**")) return base;
    Node exponent = signed_term();
    // As in Python, 2 ** -1 is no integer.
    if (exponent.op == Op::integer && exponent.integer < 0) exponent.op = Op::real;
    return branch(Op::power, offset, std::move(base), std::move(exponent));
  }

  Node postfix() {
    Node node = atom();
    while (true) {
      if (accept(".")) {
        if (peek().kind != Token::Kind::word) unexpected("a name");
        node = branch(Op::attribute, peek().offset, std::move(node));
        node.text = tokens_[next_++].text;
      } else if (accept("[")) {
        node = subscript(std::move(node));
      } else if (node.op == Op::name && accept("(")) {
        node.op = Op::call;
        node.children = items(")");
      } else if (node.op == Op::attribute && accept("(")) {
        node.op = Op::method;
        for (Node& argument : items(")")) node.children.push_back(std::move(argument));
      } else {
        return node;
      }
    }
  }

  Node subscript(Node subject) {
    const std::size_t offset = peek().offset;
    const auto bound = [&](std::string_view stop) {
      return peek().text == stop ? Node{.op = Op::omitted, .offset = offset} : expression();
    };
    Node node = branch(Op::index, offset, std::move(subject), bound(":"));
    if (accept(":")) {
      node.op = Op::slice;
      node.children.push_back(bound("]"));
    }
    expect("]");
    return node;
  }

  std::vector<Node> items(const std::string& close) {
    std::vector<Node> nodes;
    while (!accept(close)) {
      const std::size_t offset = peek().offset;
      nodes.push_back(accept("*") ? branch(Op::splat, offset, expression()) : expression());
      if (peek().text != close && !accept(",")) unexpected("',' or '" + close + "'");
    }
    return nodes;
  }

  Node atom() {
    const Token& token = peek();
    if (accept("(")) {
      std::vector<Node> inner = items(")");
      const bool is_tuple = inner.size() != 1 || tokens_[next_ - 2].text == ",";
      if (!is_tuple) return std::move(inner[0]);
      return {.op = Op::list, .offset = token.offset, .children = std::move(inner)};
    }
    if (accept("[")) return {.op = Op::list, .offset = token.offset, .children = items("]")};
    if (token.kind == Token::Kind::symbol || token.kind == Token::Kind::end) unexpected("a value");
    ++next_;
    if (token.kind == Token::Kind::number) return number_node(token);
    return token.kind == Token::Kind::string ? string_node(token) : word_node(token);
  }

  std::vector<Token> tokens_;
  std::size_t next_ = 0;
  std::size_t copied_ = 0;
  int depth_ = 0;
};

}  // namespace

Node parse(std::string_view source) { return Parser(source).whole(); }

bool same(const Node& a, const Node& b) {
  const auto is_number = [](const Node& n) { return n.op == Op::integer || n.op == Op::real; };
  if (is_number(a) && is_number(b) && (a.op == Op::real || b.op == Op::real)) {
    return a.real == b.real || (std::isnan(a.real) && std::isnan(b.real));
  }
  return a.op == b.op && a.text == b.text && a.integer == b.integer &&
         std::ranges::equal(a.children, b.children, same);
}

}  // namespace optstate::expression
