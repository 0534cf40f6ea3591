#include "formats/safetensors/json_structure.hpp"

#include <bit>

#include "state/limits.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

class StructureReader {
 public:
  explicit StructureReader(const TensorFinder& find_tensor) : find_tensor_(find_tensor) {}

  StateDict optimizer(const Json& in) {
    StateDict state{.kind = in.at("kind"),
                    .version = in.at("version"),
                    .global = map(in.at("global")),
                    .has_membership = in.at("has_membership"),
                    .has_names = in.at("has_names")};
    for (const Json& param : in.at("params")) {
      ParamState out{.state = map(param.at("state")),
                     .aliases = param.value("aliases", std::vector<std::string>())};
      if (param.contains("shape") && param.contains("dtype")) {
        out.dtype = dtype(param);
        out.shape = param.at("shape").get<std::vector<std::int64_t>>();
        checked_byte_span(*out.dtype, *out.shape, row_major_strides(*out.shape));
      }
      if (!state.params.insert(param.at("name"), std::move(out)))
        fail(Code::bad_format, "two parameters have one name");
    }
    for (const Json& group : in.at("groups"))
      state.groups.push_back({group.at("params"), map(group.at("options"))});
    return state;
  }

  Value value(const Json& in) {
    if (in.is_null()) return {};
    if (in.is_boolean()) return in.get<bool>();
    if (in.is_number_integer()) return in.get<std::int64_t>();
    if (in.is_number()) return in.get<double>();
    if (in.is_string()) return in.get<std::string>();
    if (in.is_array()) return items<List>(in);
    if (in.contains("tensor"))
      return find_tensor_(in.at("tensor"), dtype(in),
                          in.value("strides", std::vector<std::int64_t>()));
    if (in.contains("dict")) return map(in);
    if (in.contains("tuple")) return items<Tuple>(in.at("tuple"));
    if (in.contains("float_bits"))
      return std::bit_cast<double>(in.at("float_bits").get<std::int64_t>());
    if (in.contains("object")) return object(in.at("object"));
    if (in.contains("sparse")) {
      return make_sparse(in.at("sparse").get<std::vector<std::int64_t>>(),
                         {value(in.at("indices")), value(in.at("values")), in.at("coalesced")});
    }
    const auto bytes = in.at("bytes").get<std::vector<std::uint8_t>>();
    return Bytes{{bytes.begin(), bytes.end()}};
  }

 private:
  static at::ScalarType dtype(const Json& in) {
    const std::string name = in.at("dtype");
    const std::optional<at::ScalarType> found = find_dtype(name);
    if (!found) fail(Code::unsupported, "this libtorch has no dtype ", name.substr(0, 40));
    return *found;
  }

  template <class Sequence>
  Sequence items(const Json& in) {
    Sequence out;
    for (const Json& item : in.get_ref<const Json::array_t&>()) out.push_back(value(item));
    return out;
  }

  Map map(const Json& in) {
    const Json& pairs = in.at("dict");
    Map out;
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      const Json& key = pairs.at(i);
      out[key.is_string() ? Key(key.get<std::string>()) : Key(key.get<std::int64_t>())] =
          value(pairs.at(i + 1));
    }
    if (in.contains("class")) out.subclass = std::make_shared<const Object>(object(in.at("class")));
    return out;
  }

  Object object(const Json& in) {
    const int form = in.at("form");
    if (form < 0 || form > 2 || in.at("entries").size() % 2 != 0)
      fail(Code::bad_format, "an object is malformed");
    return {in.at("module"),
            in.at("name"),
            static_cast<Object::Form>(form),
            items<Tuple>(in.at("arguments")),
            value(in.at("state")),
            items<List>(in.at("items")),
            items<List>(in.at("entries"))};
  }

  const TensorFinder& find_tensor_;
};

}  // namespace

Document document_of_structure(const Json& structure, const TensorFinder& find_tensor) {
  if (structure.at("version") != kStructureVersion)
    fail(Code::wrong_version,
         "its metadata is from a newer version of optstate; upgrade to read it");
  StructureReader reader(find_tensor);
  Document document;
  for (const Json& entry : structure.at("entries")) {
    Entry read = entry.contains("optimizer")
                     ? Entry(table_of(reader.optimizer(entry.at("optimizer"))))
                     : reader.value(entry.at("value"));
    if (!document.insert(entry.at("name"), std::move(read)))
      fail(Code::bad_format, "two entries have one name");
  }
  return document;
}

Json parse_json(std::string_view text, const char* subject) {
  // Counted beforehand, since nlohmann's depth callback takes quadratic time on large objects.
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (!in_string) depth += (c == '[' || c == '{' ? 1 : 0) - (c == ']' || c == '}' ? 1 : 0);
    if (depth > (3 * kMaxDepth) + 16)
      fail(Code::limit, "values nest more than ", kMaxDepth, " deep");
  }
  Json parsed = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!parsed.is_object()) fail(Code::damaged, subject, " is damaged: it is not a JSON object");
  return parsed;
}

}  // namespace optstate::detail
