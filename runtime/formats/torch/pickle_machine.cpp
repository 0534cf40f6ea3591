#include "formats/torch/pickle_machine.hpp"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <array>

#include "formats/byte_cursor.hpp"
#include "formats/torch/pickle_opcodes.hpp"
#include "formats/torch/pickle_screen.hpp"

namespace optstate::detail {
namespace {

using Kind = PickleNode::Kind;
using Nodes = std::vector<PickleNode*>;

void require_in_pickle(bool condition, const char* what) {
  if (!condition) fail(Code::bad_format, "the pickle is malformed: ", what);
}

class Machine {
 public:
  Machine(std::string_view bytes, std::deque<PickleNode>& nodes)
      : in_(bytes, "the pickle"), nodes_(nodes) {}

  PickleNode* run() {
    for (auto op = in_.read<Opcode>(); op != Opcode::stop; op = in_.read<Opcode>()) {
      if (!push_scalar(op) && !push_container(op) && !apply(op)) {
        fail(Code::bad_format, "the pickle has opcode ", static_cast<int>(op),
             ", which protocols 2 to 5 do not write to files");
      }
    }
    return pop();
  }

 private:
  PickleNode* make(Kind kind, Nodes items = {}) {
    return &nodes_.emplace_back(PickleNode{.kind = kind, .items = std::move(items)});
  }
  PickleNode* make_text(Kind kind, std::string_view text) {
    return &nodes_.emplace_back(PickleNode{.kind = kind, .text = text});
  }
  void push(Kind kind, Nodes items = {}) { stack_.push_back(make(kind, std::move(items))); }

  void push_shared(PickleNode*& node, Kind kind, std::int64_t number = 0) {
    if (node == nullptr) node = &nodes_.emplace_back(PickleNode{.kind = kind, .integer = number});
    stack_.push_back(node);
  }

  void push_number(Kind kind, std::int64_t number) {
    const bool small = kind == Kind::integer && number >= 0 && number < std::ssize(small_integers_);
    PickleNode* fresh = nullptr;
    push_shared(small ? small_integers_.at(static_cast<std::size_t>(number)) : fresh, kind, number);
  }

  template <class Length>
  void push_text(Kind kind) {
    stack_.push_back(make_text(kind, in_.take(in_.read<Length>())));
  }

  void push_long(std::string_view bytes) {
    if (bytes.size() > sizeof(std::int64_t)) {
      stack_.push_back(make_text(Kind::big_integer, bytes));
      return;
    }
    std::int64_t number = !bytes.empty() && static_cast<signed char>(bytes.back()) < 0 ? -1 : 0;
    bytes.copy(reinterpret_cast<char*>(&number), bytes.size());
    push_number(Kind::integer, number);
  }

  std::size_t floor() const { return marks_.empty() ? 0 : marks_.back(); }

  Nodes pop_last(std::size_t count) {
    require_in_pickle(stack_.size() >= floor() + count, "its stack runs empty");
    Nodes items(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  Nodes pop_to_mark() {
    require_in_pickle(!marks_.empty(), "a mark is missing");
    Nodes items = pop_last(stack_.size() - floor());
    marks_.pop_back();
    return items;
  }

  PickleNode* top() const {
    require_in_pickle(stack_.size() > floor(), "its stack runs empty");
    return stack_.back();
  }

  PickleNode* pop() {
    PickleNode* const node = top();
    stack_.pop_back();
    return node;
  }

  PickleNode* line() {
    PickleNode* const node = make_text(Kind::string, in_.take(in_.rest().find('\n')));
    in_.take(1);
    return node;
  }

  // Containers are memoised while empty and filled later, hence nodes that are shared.
  void extend(Kind kind, const Nodes& items) {
    PickleNode* target = top();
    require_in_pickle(kind != Kind::dict || items.size() % 2 == 0, "a key has no value");
    if (kind != Kind::set && (target->kind == Kind::call || target->kind == Kind::instance)) {
      PickleNode*& part =
          target->items[kind == Kind::list ? PickleNode::appended : PickleNode::entries];
      if (part == nullptr) part = make(kind);
      target = part;
    }
    if (target->kind == Kind::unsupported) return;
    require_in_pickle(target->kind == kind, "items are added to something that takes none");
    target->items.insert(target->items.end(), items.begin(), items.end());
  }

  void construct(Kind kind) {
    Nodes parts = pop_last(2);
    require_in_pickle(parts[PickleNode::arguments]->kind == Kind::tuple, "arguments are no tuple");
    parts.resize(PickleNode::part_count);
    push(kind, std::move(parts));
  }

  void remember(std::size_t key) {
    if (key == memo_in_order_.size()) memo_in_order_.emplace_back();
    (key < memo_in_order_.size() ? memo_in_order_[key] : memo_[key]) = top();
  }

  void recall(std::uint32_t key) {
    if (key < memo_in_order_.size()) return stack_.push_back(memo_in_order_[key]);
    const auto found = memo_.find(key);
    require_in_pickle(found != memo_.end(), "it refers to something that it has not stored");
    stack_.push_back(found->second);
  }

  bool push_scalar(Opcode op) {
    switch (op) {
      case Opcode::none: push_shared(none_, Kind::none); break;
      case Opcode::newtrue: push_shared(true_, Kind::boolean, 1); break;
      case Opcode::newfalse: push_shared(false_, Kind::boolean); break;
      case Opcode::binint: push_number(Kind::integer, in_.read<std::int32_t>()); break;
      case Opcode::binint1: push_number(Kind::integer, in_.read<std::uint8_t>()); break;
      case Opcode::binint2: push_number(Kind::integer, in_.read<std::uint16_t>()); break;
      case Opcode::long1: push_long(in_.take(in_.read<std::uint8_t>())); break;
      case Opcode::long4: push_long(in_.take(in_.read<std::uint32_t>())); break;
      case Opcode::binfloat:
        push_number(Kind::real,
                    static_cast<std::int64_t>(__builtin_bswap64(in_.read<std::uint64_t>())));
        break;
      case Opcode::short_binstring:
      case Opcode::short_binunicode: push_text<std::uint8_t>(Kind::string); break;
      case Opcode::binstring:
      case Opcode::binunicode: push_text<std::uint32_t>(Kind::string); break;
      case Opcode::binunicode8: push_text<std::uint64_t>(Kind::string); break;
      case Opcode::short_binbytes: push_text<std::uint8_t>(Kind::bytes); break;
      case Opcode::binbytes: push_text<std::uint32_t>(Kind::bytes); break;
      case Opcode::binbytes8: push_text<std::uint64_t>(Kind::bytes); break;
      case Opcode::bytearray8: push_text<std::uint64_t>(Kind::byte_array); break;
      default: return false;
    }
    return true;
  }

  bool push_container(Opcode op) {
    switch (op) {
      case Opcode::empty_tuple: push_shared(empty_tuple_, Kind::tuple); break;
      case Opcode::tuple1: push(Kind::tuple, pop_last(1)); break;
      case Opcode::tuple2: push(Kind::tuple, pop_last(2)); break;
      case Opcode::tuple3: push(Kind::tuple, pop_last(3)); break;
      case Opcode::tuple: push(Kind::tuple, pop_to_mark()); break;
      case Opcode::empty_list: push(Kind::list); break;
      case Opcode::list: push(Kind::list, pop_to_mark()); break;
      case Opcode::empty_dict: push(Kind::dict); break;
      case Opcode::dict:
        push(Kind::dict, pop_to_mark());
        require_in_pickle(top()->items.size() % 2 == 0, "a key has no value");
        break;
      case Opcode::empty_set: push(Kind::set); break;
      case Opcode::frozenset: push(Kind::frozen_set, pop_to_mark()); break;
      case Opcode::global: push(Kind::global, {line(), line()}); break;
      case Opcode::stack_global:
        push(Kind::global, pop_last(2));
        require_in_pickle(
            top()->items[0]->kind == Kind::string && top()->items[1]->kind == Kind::string,
            "a global has no name");
        break;
      case Opcode::binpersid: push(Kind::persistent, pop_last(1)); break;
      case Opcode::reduce: construct(Kind::call); break;
      case Opcode::newobj: construct(Kind::instance); break;
      case Opcode::newobj_ex:
        pop_last(3);
        stack_.push_back(make_text(Kind::unsupported, "an object built with keyword arguments"));
        break;
      default: return false;
    }
    return true;
  }

  bool apply(Opcode op) {
    switch (op) {
      case Opcode::proto:
        require_in_pickle(in_.read<std::uint8_t>() <= 5, "its protocol is newer than 5");
        break;
      case Opcode::frame: in_.take(8); break;
      case Opcode::mark: marks_.push_back(stack_.size()); break;
      case Opcode::pop: pop(); break;
      case Opcode::pop_mark: pop_to_mark(); break;
      case Opcode::dup: stack_.push_back(top()); break;
      case Opcode::binput: remember(in_.read<std::uint8_t>()); break;
      case Opcode::long_binput: remember(in_.read<std::uint32_t>()); break;
      case Opcode::memoize: remember(memo_in_order_.size() + memo_.size()); break;
      case Opcode::binget: recall(in_.read<std::uint8_t>()); break;
      case Opcode::long_binget: recall(in_.read<std::uint32_t>()); break;
      case Opcode::append: extend(Kind::list, pop_last(1)); break;
      case Opcode::appends: extend(Kind::list, pop_to_mark()); break;
      case Opcode::setitem: extend(Kind::dict, pop_last(2)); break;
      case Opcode::setitems: extend(Kind::dict, pop_to_mark()); break;
      case Opcode::additems: extend(Kind::set, pop_to_mark()); break;
      case Opcode::build: {
        PickleNode* const state = pop();
        if (top()->kind == Kind::unsupported) break;
        require_in_pickle(top()->kind == Kind::call || top()->kind == Kind::instance,
                          "state is given to something that is no object");
        top()->items[PickleNode::state] = state;
        break;
      }
      default: return false;
    }
    return true;
  }

  ByteCursor in_;
  std::deque<PickleNode>& nodes_;
  Nodes stack_;
  std::vector<std::size_t> marks_;
  std::deque<PickleNode*> memo_in_order_;  // Python's keys count up from 0.
  ska::flat_hash_map<std::size_t, PickleNode*> memo_;
  PickleNode* none_ = nullptr;
  PickleNode* true_ = nullptr;
  PickleNode* false_ = nullptr;
  PickleNode* empty_tuple_ = nullptr;
  std::array<PickleNode*, 256> small_integers_{};
};

}  // namespace

Pickle::Pickle(std::string_view& bytes) {
  const std::string_view screened = screen_pickle(bytes);
  root_ = Machine(screened, nodes_).run();
  bytes.remove_prefix(screened.size());
  measure(root_, 0, screened.size());
}

// Finds what the graph would cost as a tree, before any of it is built.
void Pickle::measure(PickleNode*& node, int depth, std::uint64_t size) {
  if (node->on_path) {
    node = &nodes_.emplace_back(
        PickleNode{.kind = Kind::unsupported, .text = "an object that contains itself"});
  }
  require_pickle_within_caps(size, depth + node->height, 0);
  if (node->weight > 0) return;
  node->on_path = true;
  std::uint64_t weight = 1 + (node->text.size() / 64);
  for (PickleNode*& item : node->items) {
    if (item == nullptr) continue;
    measure(item, depth + 1, size);
    weight += item->weight;
    node->height = std::max(node->height, static_cast<std::uint8_t>(item->height + 1));
  }
  require_pickle_within_caps(size, 0, weight);
  node->on_path = false;
  node->weight = static_cast<std::uint32_t>(weight);
}

}  // namespace optstate::detail
