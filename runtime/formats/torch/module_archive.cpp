#include "formats/torch/module_archive.hpp"

#include <algorithm>
#include <unordered_set>

#include "formats/layouts/python_layout.hpp"
#include "formats/torch/torch_files.hpp"
#include "formats/torch/torch_storage.hpp"
#include "state/limits.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

constexpr const char* kBareSubmodulesKey = "optstate_submodules";

Map only_module_in(Document document) {
  for (const auto& name : {kGeneratorsEntry, kSaverEntry}) document.erase(name);
  Value root = root_of(document);
  const Map* top = root.get_if<Map>();
  if (top != nullptr && top->size() == 1 && top->begin()->second.is<Map>())
    top = &top->begin()->second.as<Map>();
  const auto is_tensor = [](const Map::value_type& item) {
    return info_of(item.second).has_value();
  };
  if (top == nullptr || top->empty())
    fail(Code::unsupported, "libtorch's archive holds one module, and this has no tensors by name");
  const auto other = std::ranges::find_if_not(*top, is_tensor);
  if (other == top->end()) return *top;
  raise({.code = Code::unsupported,
         .path = {other->first},
         .message = "is no tensor; libtorch's archive holds the tensors of one module, and nothing "
                    "else"});
}

// The module at a dotted name, which is made if need be. Null if a tensor is in the way.
Map* submodule_at(Map& root, std::string_view name) {
  if (std::ranges::count(name, '.') >= kMaxDepth / 2)
    fail(Code::limit, "modules nest more than ", kMaxDepth / 2, " deep");
  Map* module = &root;
  while (module != nullptr && !name.empty()) {
    const std::string segment(name.substr(0, name.find('.')));
    name.remove_prefix(std::min(name.size(), segment.size() + 1));
    module->insert(segment, Map());
    module = module->at(segment).get_if<Map>();
  }
  return module;
}

Map nested_modules(const Map& tensors) {
  Map root;
  for (const auto& [key, tensor] : tensors) {
    const TensorInfo info = *info_of(tensor);
    if (info.sparse || std::ranges::count(kStorageClasses, info.dtype,
                                          &decltype(kStorageClasses)::value_type::second) == 0)
      raise({.code = Code::unsupported,
             .path = {key},
             .message = "is " + to_string(tensor) + ", which libtorch's archive cannot hold"});
    const std::string name = key_text(key);
    const std::size_t dot = name.rfind('.');
    Map* const module = submodule_at(root, dot == std::string::npos ? "" : name.substr(0, dot));
    if (module == nullptr || !module->insert(name.substr(dot + 1), tensor))
      raise({.code = Code::ambiguous,
             .path = {key},
             .message = "has a name that is both a tensor's and a submodule's"});
  }
  const Map* const beside = tensors.subclass ? tensors.subclass->state.get_if<Map>() : nullptr;
  for (const char* key : {kBareSubmodulesKey, "_metadata"}) {
    if (beside == nullptr || !beside->contains(key)) continue;
    for (const auto& item : beside->at(key).as<Map>()) submodule_at(root, key_text(item.first));
  }
  return root;
}

// Names are only ever text in the code, whatever they hold.
std::string script_literal(const std::string& name) {
  std::string literal = "\"";
  for (const unsigned char c : name) {
    const auto digit = [&](unsigned shift) { return static_cast<char>('0' + ((c >> shift) & 7U)); };
    const bool is_plain = c >= ' ' && c != '"' && c != '\\' && c != 0x7F;
    literal += is_plain ? std::string(1, static_cast<char>(c))
                        : std::string{'\\', digit(6), digit(3), digit(0)};
  }
  return literal + "\"";
}

// Each module is an instance of a TorchScript class that declares its attributes. `classes` numbers
// those by their bodies.
Object script_object(Map module, Dict<std::string>& classes) {
  std::string buffers;
  std::string attributes;
  for (auto& [key, item] : module) {
    const std::string name = script_literal(key.name());
    if (item.is<Map>()) item = script_object(std::move(item.as<Map>()), classes);
    if (!item.is<Object>()) buffers += name + ", ";
    attributes += c10::str(
        "  __annotations__[", name,
        "] = ", item.is<Object>() ? "__torch__." + item.as<Object>().name : "Tensor", "\n");
  }
  const std::string body = c10::str("  __parameters__ = []\n  __buffers__ = [", buffers,
                                    "]\n  __annotations__ = []\n", attributes);
  classes.insert(body, c10::str("Module", classes.size()));
  return {.module = "__torch__", .name = classes.at(body), .state = std::move(module)};
}

}  // namespace

void record_bare_submodules(Map& tensors, std::span<const std::string> submodules) {
  std::unordered_set<std::string_view> implied;
  for (const auto& item : tensors) {
    std::string_view name = item.first.name();
    while (name.find('.') != std::string::npos &&
           implied.insert(name = name.substr(0, name.rfind('.'))).second) {
    }
  }
  Map bare;
  for (const std::string& name : submodules) {
    if (!implied.contains(name)) bare.insert(name, None());
  }
  if (bare.empty()) return;
  tensors.subclass = std::make_shared<const Object>(Object{
      "collections", "OrderedDict", Object::Form::call, {}, Map{{kBareSubmodulesKey, bare}}});
}

void write_module_archive(const Location& target, const Document& document,
                          const WorkOptions& work) {
  Dict<std::string> classes;
  const Value root = script_object(nested_modules(only_module_in(document)), classes);
  std::string code;
  for (const auto& [body, name] : classes) code += c10::str("class ", name, "(Module):\n", body);
  ZipImage image;
  add_torch_zip(image, root, {{"code/__torch__.py", code}, {"constants.pkl", pickle_of(Tuple())}});
  image.replace(target, work);
}

}  // namespace optstate::detail
