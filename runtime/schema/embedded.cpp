#include "schema/embedded.hpp"

#include <algorithm>
#include <deque>

#include "expression/expression.hpp"
#include "schema/rules.hpp"
#include "state/varint.hpp"

namespace optstate::detail {
namespace {

constexpr std::size_t kMostSchemaBytes = std::size_t{256} << 10U;
constexpr std::int64_t kMostTableFields = 256;
constexpr std::int64_t kMostSchemaFields = 1024;
constexpr int kDeepestTable = 8;

// A field's members, in the order of their bits. New ones go last.
using F = FieldSpec;
constexpr std::array kTextMembers = {
    &F::name,   &F::fallback, &F::choices, &F::wire,       &F::was,    &F::when,
    &F::check,  &F::init,     &F::form,    &F::class_name, &F::shape,  &F::dtype,
    &F::device, &F::strides,  &F::length,  &F::null_items, &F::values, &F::item_when};
constexpr std::array kFlagMembers = {&F::counter,    &F::optional,   &F::nullable,
                                     &F::backfill,   &F::hint,       &F::sparse,
                                     &F::initialize, &F::deprecated, &F::setting};
// By their codes.
constexpr std::array kFieldTypes = {FieldType::boolean, FieldType::integer, FieldType::real,
                                    FieldType::string,  FieldType::tensor,  FieldType::table,
                                    FieldType::object,  FieldType::any,     FieldType::dtype};

enum SchemaFlag : std::uint8_t {
  kOrdered = 1,
  kEager = 2,
  kFirstParamOnly = 4,
  kHasCheck = 8,
  kWraps = 16,
  kByPairs = 32,
  kBarAsInPython = 64
};

// optstate 0.2.0 let `|` bind more loosely than `if`.
bool depends_on_precedence(std::string_view rule) {
  return rule.find('|') != std::string_view::npos && rule.find("else") != std::string_view::npos;
}

struct SchemaEncoder {
  void text(std::string_view value) {
    append_varint(bytes, std::ssize(value));
    bytes += value;
  }

  void table(const TableSpec* spec, int depth) {
    append_varint(bytes, spec == nullptr ? 0 : (spec->open ? 2 : 1));
    if (spec != nullptr) fields(spec->fields, depth);
  }

  void fields(std::span<const FieldSpec> all, int depth) {
    count += std::ssize(all);
    fits = fits && depth <= kDeepestTable && std::ssize(all) <= kMostTableFields &&
           count <= kMostSchemaFields;
    if (!fits) return;
    append_varint(bytes, std::ssize(all));
    for (const FieldSpec& field : all) {
      mixes_bar_and_if = mixes_bar_and_if || depends_on_precedence(field.shape) ||
                         depends_on_precedence(field.dtype);
      std::uint32_t flags = 0;
      std::uint32_t texts = 0;
      for (std::size_t i = 0; i < kFlagMembers.size(); ++i)
        flags |= (field.*kFlagMembers.at(i) ? 1U : 0U) << i;
      for (std::size_t i = 0; i < kTextMembers.size(); ++i)
        texts |= ((field.*kTextMembers.at(i)).empty() ? 0U : 1U) << i;
      for (const auto number :
           {static_cast<std::uint32_t>(std::ranges::find(kFieldTypes, field.type) -
                                       kFieldTypes.begin()),
            static_cast<std::uint32_t>(field.container), flags, texts})
        append_varint(bytes, number);
      for (const auto member : kTextMembers) {
        if (!(field.*member).empty()) text(field.*member);
      }
      if (field.type == FieldType::table) table(field.table, depth + 1);
    }
  }

  std::string bytes;
  std::int64_t count = 0;
  bool fits = true;
  bool mixes_bar_and_if = false;
};

void require_in_schema(bool condition, const char* fault) {
  if (!condition) fail(Code::bad_format, "the schema in the file is malformed: ", fault);
}

// The spec points into this object.
class DecodedSchema {
 public:
  explicit DecodedSchema(const StateTable& state)
      : kind_(state.kind), bytes_(state.schema), rest_(bytes_) {
    const std::int64_t flags = number(127);
    spec = {.kind = kind_,
            .version = state.version,
            .group = table(0),
            .state = table(0),
            .global = table(0),
            .constants = fields(0),
            .ordered = (flags & kOrdered) != 0,
            .eager = (flags & kEager) != 0,
            .first_param_only = (flags & kFirstParamOnly) != 0,
            .migrate = text(),
            .predicate = text(),
            .check = (flags & kHasCheck) != 0 ? text() : ""};
    if ((flags & kWraps) != 0) spec.wrapper = {text(), text(), (flags & kByPairs) != 0};
    is_bar_as_in_python_ = (flags & kBarAsInPython) != 0;
    require_in_schema(rest_.empty(), "it goes on after its end");
  }
  DecodedSchema(const DecodedSchema&) = delete;
  DecodedSchema& operator=(const DecodedSchema&) = delete;

  // A `backfill` could ask for any amount of memory, and a reader needs only to let it be absent.
  // A rule that meant something else when it was saved is not asked.
  void fit_for_reading() {
    for (std::vector<FieldSpec>& list : fields_) {
      for (FieldSpec& field : list) {
        field.optional = std::exchange(field.backfill, false) || field.optional;
        for (std::string_view* rule : {&field.shape, &field.dtype}) {
          if (!is_bar_as_in_python_ && depends_on_precedence(*rule)) *rule = "any";
        }
      }
    }
  }

  SchemaSpec spec;

 private:
  std::int64_t number(std::int64_t most) {
    const std::int64_t value = take_varint(rest_);
    require_in_schema(value >= 0 && value <= most, "a number is out of range");
    return value;
  }

  std::string_view text() {
    const auto size = static_cast<std::size_t>(number(kMostSchemaBytes));
    require_in_schema(size <= rest_.size(), "a text is cut short");
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  const TableSpec* table(int depth) {
    const std::int64_t form = number(2);
    return form == 0 ? nullptr : &tables_.emplace_back(TableSpec{fields(depth), form == 2});
  }

  std::span<const FieldSpec> fields(int depth) {
    std::vector<FieldSpec> all(number(kMostTableFields));
    count_ += std::ssize(all);
    if (depth > kDeepestTable || count_ > kMostSchemaFields)
      fail(Code::limit, "the schema in the file is too large");
    for (FieldSpec& field : all) {
      field.type = kFieldTypes.at(number(kFieldTypes.size() - 1));
      field.container = static_cast<Container>(number(static_cast<int>(Container::int_map)));
      const std::int64_t flags = number((1 << kFlagMembers.size()) - 1);
      const std::int64_t texts = number((1 << kTextMembers.size()) - 1);
      for (std::size_t i = 0; i < kFlagMembers.size(); ++i)
        field.*kFlagMembers.at(i) = (flags >> i & 1) != 0;
      for (std::size_t i = 0; i < kTextMembers.size(); ++i)
        field.*kTextMembers.at(i) = (texts >> i & 1) != 0 ? text() : "";
      if (field.type == FieldType::table) field.table = table(depth + 1);
      require_in_schema((field.type == FieldType::table) == (field.table != nullptr),
                        "a table is absent");
      require_in_schema(field.choices.size() <= 4096 && field.was.size() <= 1024,
                        "a list of names is too long");
    }
    return fields_.emplace_back(std::move(all));
  }

  std::string kind_;
  std::string bytes_;
  std::string_view rest_;
  std::int64_t count_ = 0;
  bool is_bar_as_in_python_ = false;
  std::deque<std::vector<FieldSpec>> fields_;
  std::deque<TableSpec> tables_;
};

// What optstatec would have checked, and the library relies on.
void require_sound_keys(const TableRules& table) {
  for (const FieldRules& field : table.fields) {
    require_in_schema(table.find(field.spec.name) == &field && field.spec.name != kExtraKey,
                      "a field's name is taken");
    for (const expression::WireStep& step : field.wire.path)
      require_in_schema(step.index.value_or(0) < table.fields.size(), "a tuple has a gap");
    for (const FieldRules& other : table.fields)
      require_in_schema(!clashes(field.wire, other.wire), "a key is used in two ways");
    require_sound_keys(field.table);
  }
}

std::shared_ptr<DecodedSchema> decoded_schema(const StateTable& state) {
  if (state.schema.size() > kMostSchemaBytes)
    fail(Code::limit, "the schema in the file is too large");
  return std::make_shared<DecodedSchema>(state);
}

}  // namespace

std::string encode_schema(const SchemaSpec& spec) {
  SchemaEncoder out;
  for (const TableSpec* table : {spec.group, spec.state, spec.global}) out.table(table, 0);
  out.fields(spec.constants, 0);
  out.text(spec.migrate);
  out.text(spec.predicate);
  if (!spec.check.empty()) out.text(spec.check);
  if (spec.wrapper) {
    out.text(spec.wrapper->inner_key);
    out.text(spec.wrapper->state_key);
  }
  int flags = 0;
  for (const auto& [flag, is_set] : {std::pair(kOrdered, spec.ordered),
                                     {kEager, spec.eager},
                                     {kFirstParamOnly, spec.first_param_only},
                                     {kHasCheck, !spec.check.empty()},
                                     {kWraps, spec.wrapper.has_value()},
                                     {kByPairs, spec.wrapper && spec.wrapper->by_pairs},
                                     {kBarAsInPython, out.mixes_bar_and_if}})
    flags += is_set ? flag : 0;
  std::string bytes;
  append_varint(bytes, flags);
  bytes += out.bytes;
  return out.fits && bytes.size() <= kMostSchemaBytes ? bytes : "";
}

std::optional<Schema> embedded_schema(const StateTable& state) {
  if (state.schema.empty()) return std::nullopt;
  const std::shared_ptr<DecodedSchema> decoded = decoded_schema(state);
  decoded->fit_for_reading();
  const auto work =
      static_cast<std::int64_t>(1'000'000 + (2000 * (state.size() + state.groups.size())));
  try {
    Schema schema =
        Access::make<Schema>(decoded->spec, SchemaHooks{.owner = decoded, .work_limit = work});
    for (const TableRules* table :
         {&rules_of(schema).group, &rules_of(schema).state, &rules_of(schema).global})
      require_sound_keys(*table);
    return schema;
  } catch (const expression::SyntaxError& error) {
    require_in_schema(false, error.what());
  } catch (const rule::Undefined& error) {
    require_in_schema(false, error.what());
  }
  return std::nullopt;
}

std::optional<Schema> schema_for(const StateTable& state) {
  const Schema* const known = find_schema(state.kind);
  if (known != nullptr && (state.schema.empty() || (state.schema == rules_of(*known).encoded &&
                                                    state.version == known->version())))
    return *known;
  return embedded_schema(state);
}

std::string schema_differences(const StateTable& state, const Schema& reader) {
  const SchemaRules& rules = rules_of(reader);
  if (state.schema.empty() || state.schema == rules.encoded || state.kind != reader.kind() ||
      rules.encoded.empty())
    return "";
  Dict<std::string> saved;
  try {
    saved = declarations_of(decoded_schema(state)->spec);
  } catch (const Error&) {
    return "";
  }
  const Dict<std::string> own = declarations_of(rules.spec);
  std::vector<std::string> lines;
  for (const auto& [name, text] : saved) {
    if (!own.contains(name)) lines.push_back(c10::str(name, " is only in the file's: ", text));
    if (own.contains(name) && own.at(name) != text)
      lines.push_back(c10::str(name, " is ", text, " in the file's, and ", own.at(name), " here"));
  }
  for (const auto& [name, text] : own) {
    if (!saved.contains(name)) lines.push_back(c10::str(name, " is only here: ", text));
  }
  constexpr std::size_t kMostLines = 12;
  std::string text =
      lines.empty() ? ""
                    : "the file was saved under another schema for " + escaped(state.kind) + ":";
  for (std::size_t i = 0; i < std::min(lines.size(), kMostLines); ++i)
    text += "\n  " + escaped(lines[i].substr(0, 600));
  return text;
}

}  // namespace optstate::detail
