#include "schema/open_schema.hpp"

#include <map>
#include <mutex>

namespace optstate::detail {
namespace {

struct OpenSchema {
  std::vector<FieldSpec> options;
  TableSpec group;
  TableSpec state{.open = true};
  SchemaSpec spec;
  std::optional<Schema> schema;
};

}  // namespace

const Schema* schema_or_open(const std::string& kind, const std::vector<std::string>& option_keys) {
  if (const Schema* known = find_schema(kind)) return known;
  static std::mutex mutex;
  // The specs borrow their text from the keys.
  static std::map<std::pair<std::string, std::vector<std::string>>, OpenSchema> made;
  const std::scoped_lock lock(mutex);
  auto& [key, open] = *made.try_emplace({kind, option_keys}).first;
  if (!open.schema) {
    for (const std::string& name : key.second)
      open.options.push_back({.name = name, .type = FieldType::any, .optional = true});
    open.group = {open.options};
    open.spec = {.kind = key.first, .group = &open.group, .state = &open.state};
    // What is no class's name is the kind of a schema elsewhere, whose version is unknown here.
    if (kind.find('.') == std::string::npos) open.spec.version = 0;
    open.schema = Access::make<Schema>(open.spec, SchemaHooks{.is_stand_in = true});
  }
  return &*open.schema;
}

}  // namespace optstate::detail
