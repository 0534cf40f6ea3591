// Finding the wanted part of a file that holds more.
#pragma once

#include <string>
#include <vector>

#include "optstate/schema.hpp"
#include "state/document.hpp"

namespace optstate::detail {

/// What lies at the dotted path `key`, as the root entry; the whole document for an empty key.
/// Names may have dots of their own, and a number also selects an item of a list. A key that ends
/// inside dotted names gives a dict of the items that start with it, by the rest of their names.
Document select(Document document, const std::string& key);

/// The same part as a tree, in which optimizers are laid out as in Python.
Value tree_at(Document document, const std::string& key);

/// If the root entry is a dict, its items become the entries.
Document with_entries(Document document);

/// An entry that has one of these `keys` gets it for its name. For the empty key, the items of its
/// dict become entries. A dotted key leads into dicts, unless it would lead into another entry.
/// `as_tree` lays out an optimizer there. Throws Error where two would get one name.
Document placed_at_keys(Document document, const Dict<std::string>& keys,
                        Value (*as_tree)(const Document&));

/// The dotted paths of all optimizers, however deep and in whichever layout.
std::vector<std::string> optimizer_keys(const Document& document);

/// The only optimizer. Throws an Error that lists the candidates if there are several. `schema`
/// may be null; it helps to read flat keys and libtorch's archives.
StateTable take_optimizer(Document document, const Schema* schema);

}  // namespace optstate::detail
