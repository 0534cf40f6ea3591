#include "expression/reads.hpp"

#include <algorithm>

namespace optstate::expression {
namespace {

// An empty `field` stands for all.
void add_slots(const Names::List& table, std::string_view field, std::vector<std::size_t>& slots) {
  for (std::size_t slot = 0; slot < table.size(); ++slot) {
    if ((field.empty() || table[slot] == field) && std::ranges::count(slots, slot) == 0)
      slots.push_back(slot);
  }
}

void add_reads(const Node& node, std::string_view attribute, const Names& names,
               detail::Reads& reads) {
  for (const Node& child : node.children)
    add_reads(child, node.op == Op::attribute ? std::string_view(node.text) : "", names, reads);
  if (node.op != Op::name) return;
  if (std::ranges::count(names.self, node.text) > 0) {
    add_slots(names.self, node.text, reads.self);
  } else if (std::ranges::count(names.constants, node.text) == 0) {
    if (node.text == "group") add_slots(names.group, attribute, reads.group);
    if (node.text == "global") add_slots(names.global, attribute, reads.global);
    if (node.text == "param") (attribute == "name" ? reads.name : reads.param) = true;
    reads.outer = reads.outer || node.text == "outer";
    reads.params = reads.params || node.text == "params";
    reads.index = reads.index || node.text == "index";
  }
}

}  // namespace

bool Names::hides(std::string_view name) const {
  return std::ranges::count(self, name) + std::ranges::count(constants, name) > 0;
}

bool is_tensor_valued(const Node& node, const Names& names) {
  const auto is_one = [&](const Node& part) { return is_tensor_valued(part, names); };
  const auto is_field = [&](const Node& part) {
    return part.op == Op::name && std::ranges::count(names.tensors, part.text) > 0;
  };
  const std::string& text = node.text;
  switch (node.op) {
    case Op::name: return names.hides(text) ? is_field(node) : text == "param" || text == "eye";
    case Op::index: return is_field(node.children[0]);
    case Op::conditional: return is_one(node.children[0]) || is_one(node.children[2]);
    case Op::call:
      return (text == "abs" || text == "sqrt" || text == "min" || text == "max") &&
             std::ranges::any_of(node.children, is_one);
    default:
      return node.op >= Op::negate && node.op <= Op::power &&
             std::ranges::any_of(node.children, is_one);
  }
}

detail::Reads reads_of(const Node& rule, const Names& names) {
  detail::Reads reads;
  add_reads(rule, {}, names, reads);
  return reads;
}

}  // namespace optstate::expression
