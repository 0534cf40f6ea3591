#include <algorithm>
#include <bit>

#include "formats/element_reader.hpp"
#include "formats/torch/config_list.hpp"
#include "formats/torch/device_tensor.hpp"
#include "formats/torch/pickle_opcodes.hpp"
#include "formats/torch/torch_storage.hpp"
#include "state/failure.hpp"
#include "state/limits.hpp"

namespace optstate::detail {
namespace {

using Kind = PickleNode::Kind;
using Arguments = std::span<PickleNode* const>;

const PickleNode& of_kind(const PickleNode* node, Kind kind) {
  if (node->kind != kind) fail(Code::bad_format, "a tensor's description is malformed");
  return *node;
}

Dims dimensions(const PickleNode* node) {
  if (node->kind == Kind::call && !node->items[PickleNode::arguments]->items.empty()) {
    node = node->items[PickleNode::arguments]->items[0];  // torch.Size((...))
  }
  Dims numbers;
  for (const PickleNode* item :
       (node->kind == Kind::list ? *node : of_kind(node, Kind::tuple)).items) {
    numbers.push_back(of_kind(item, Kind::integer).integer);
  }
  return numbers;
}

Value marker(const char* name, Tuple arguments) {
  return Object{kMarkerModule, name, Object::Form::call, std::move(arguments)};
}

// Protocol 2 writes bytes as the text that has their values for code points.
std::optional<Bytes> from_latin1(std::string_view utf8) {
  Bytes bytes;
  for (std::size_t i = 0; i < utf8.size(); ++i) {
    unsigned code = static_cast<unsigned char>(utf8[i]);
    if (code >= 0x80) {
      if ((code & 0xFEU) != 0xC2 || ++i == utf8.size()) return std::nullopt;
      code = ((code & 3U) << 6U) | (static_cast<unsigned char>(utf8[i]) & 0x3FU);
    }
    bytes.data += static_cast<char>(code);
  }
  return bytes;
}

class Converter {
 public:
  explicit Converter(const StorageLookup& storages) : storages_(storages) {}

  Value value(const PickleNode& node) {
    switch (node.kind) {
      case Kind::none: return {};
      case Kind::boolean: return node.integer != 0;
      case Kind::integer: return node.integer;
      case Kind::big_integer: return marker("integer", {Bytes{std::string(node.text)}});
      case Kind::real: return std::bit_cast<double>(node.integer);
      case Kind::string: return std::string(node.text);
      case Kind::bytes: return Bytes{std::string(node.text)};
      case Kind::byte_array: return builtin("bytearray", Bytes{std::string(node.text)});
      case Kind::tuple: return items<Tuple>(&node);
      case Kind::list: return items<List>(&node);
      case Kind::set: return builtin("set", items<List>(&node));
      case Kind::frozen_set: return builtin("frozenset", items<List>(&node));
      case Kind::dict:
        if (has_plain_keys(node.items)) return map(node.items);
        return Object{.module = kMarkerModule,
                      .name = "dict",
                      .form = Object::Form::call,
                      .entries = items<List>(&node)};
      case Kind::global: return named(node, Object::Form::reference);
      case Kind::persistent: return bare_storage(node);
      case Kind::call:
      case Kind::instance: return constructed(node);
      case Kind::unsupported: break;
    }
    return marker("unsupported", {std::string(node.text)});
  }

 private:
  static Value builtin(const char* name, Value argument) {
    Object object{"builtins", name, Object::Form::call};
    object.arguments.push_back(std::move(argument));
    return object;
  }

  static Object named(const PickleNode& global, Object::Form form) {
    const std::string_view module = global.items[0]->text;
    return {std::string(module == "__builtin__" ? "builtins" : module),
            std::string(global.items[1]->text), form};
  }

  template <class Sequence>
  Sequence items(const PickleNode* node) {
    Sequence out;
    if (node == nullptr) return out;
    out.reserve(node->items.size());
    for (const PickleNode* item : node->items) out.push_back(value(*item));
    return out;
  }

  static bool has_plain_keys(Arguments entries) {
    for (std::size_t i = 0; i < entries.size(); i += 2) {
      if (entries[i]->kind != Kind::string && entries[i]->kind != Kind::integer) return false;
    }
    return true;
  }

  Map map(Arguments entries) {
    Map out;
    out.reserve(entries.size() / 2);
    for (std::size_t i = 0; i < entries.size(); i += 2) {
      const PickleNode& key = *entries[i];
      out[key.kind == Kind::string ? Key(key.text) : Key(key.integer)] = value(*entries[i + 1]);
    }
    return out;
  }

  Value constructed(const PickleNode& node) {
    const PickleNode& callable = *node.items[PickleNode::callable];
    const Arguments arguments = node.items[PickleNode::arguments]->items;
    const PickleNode* const state = node.items[PickleNode::state];
    if (callable.kind != Kind::global) {
      if (node.kind == Kind::instance)
        return marker("unsupported", {"an instance of a computed class"});
    } else if (std::optional<Value> known = known_call(callable, arguments)) {
      return std::move(*known);
    } else if (callable.items[0]->text.starts_with("__torch__") && state != nullptr) {
      return value(*state);  // libtorch's archives nest modules where Python would nest dicts.
    }

    const auto form = node.kind == Kind::call ? Object::Form::call : Object::Form::instance;
    Object object =
        callable.kind == Kind::global ? named(callable, form) : Object{kMarkerModule, "call", form};
    object.arguments = items<Tuple>(node.items[PickleNode::arguments]);
    if (callable.kind != Kind::global)
      object.arguments.insert(object.arguments.begin(), value(callable));
    if (state != nullptr) object.state = value(*state);
    if (std::optional<Value> list = config_list(object)) return std::move(*list);
    object.items = items<List>(node.items[PickleNode::appended]);

    const PickleNode* const entries = node.items[PickleNode::entries];
    const bool is_dict = entries != nullptr || callable.is_global("collections", "OrderedDict") ||
                         callable.is_global("collections", "defaultdict");
    if (!is_dict || (entries != nullptr && !has_plain_keys(entries->items))) {
      object.entries = items<List>(entries);
      return object;
    }
    Map dict = entries == nullptr ? Map() : map(entries->items);
    dict.subclass = std::make_shared<const Object>(std::move(object));
    return dict;
  }

  std::optional<Value> known_call(const PickleNode& callable, Arguments arguments) {
    const std::string_view module = callable.items[0]->text;
    const std::string_view name = callable.items[1]->text;
    if (module == "torch._utils" && !arguments.empty()) {
      if (name == "_rebuild_tensor_v2" || name == "_rebuild_tensor_v3" ||
          name == "_rebuild_tensor") {
        return tensor(arguments, name.ends_with("v3"));
      }
      if (name == "_rebuild_parameter" || name == "_rebuild_parameter_with_state")
        return value(*arguments[0]);
      if (arguments.size() == 4 &&
          (name.starts_with("_rebuild_device_tensor_") || name == "_rebuild_xla_tensor"))
        return device_tensor(value(*arguments[0]),
                             dtype_named(of_kind(arguments[1], Kind::global).items[1]->text));
      if (name == "_rebuild_sparse_tensor" && arguments.size() == 2) return sparse(arguments);
    }
    // A plain tensor with Python attributes, such as torch.compile leaves on state. They are
    // dropped.
    if ((module == "torch._tensor" || module == "torch.tensor") &&
        name.starts_with("_rebuild_from_type") && arguments.size() == 4 &&
        arguments[0]->kind == Kind::global && arguments[2]->kind == Kind::tuple &&
        (arguments[1]->is_global("torch", "Tensor") ||
         arguments[1]->is_global("torch.nn.parameter", "Parameter")))
      return known_call(*arguments[0], arguments[2]->items);
    // TorchScript wraps its lists and dicts in calls that only add a type.
    if (module == "torch.jit._pickle" && !arguments.empty()) return value(*arguments[0]);
    if (module == "_codecs" && name == "encode" && arguments.size() == 2 &&
        arguments[1]->text == "latin1") {
      return from_latin1(arguments[0]->text);
    }
    if ((module == "__builtin__" || module == "builtins") && name == "bytes" && arguments.empty())
      return Bytes();
    return std::nullopt;
  }

  Value tensor(Arguments arguments, bool names_dtype) {
    if (arguments.size() < (names_dtype ? 7 : 4))
      fail(Code::bad_format, "a tensor's description is too short");
    const StorageId id = storage_id(*arguments[0]);
    StoredTensor stored{
        .dtype = id.dtype, .shape = dimensions(arguments[2]), .strides = dimensions(arguments[3])};
    if (names_dtype) stored.dtype = dtype_named(of_kind(arguments[6], Kind::global).items[1]->text);
    const StorageBytes storage = storages_(id.key);
    const std::uint64_t item_size = c10::elementSize(stored.dtype);
    const std::uint64_t span = stored.byte_span();
    const auto first =
        span == 0 ? 0 : static_cast<std::uint64_t>(of_kind(arguments[1], Kind::integer).integer);
    if (first > storage.block.size / item_size || span > storage.block.size - (first * item_size)) {
      fail(Code::damaged, "a tensor of shape ", at::IntArrayRef(stored.shape),
           " reaches outside its storage, ", id.key.substr(0, 40));
    }
    if (static_cast<std::uint64_t>(c10::multiply_integers(stored.shape)) * item_size /
            kMaxExpansion >
        span + (std::uint64_t{1} << 17U)) {
      fail(Code::limit, "an expanded tensor of shape ", at::IntArrayRef(stored.shape),
           " is far larger than its storage");
    }
    stored.payload = storage.payload;
    stored.offset = storage.block.offset + (first * item_size);
    stored.element = elements_.element_of(stored, storage.block);
    Value result = Stored(std::make_shared<StoredTensor>(std::move(stored)));

    const std::size_t flags_at = names_dtype ? 7 : 6;
    if (arguments.size() <= flags_at || arguments[flags_at]->kind != Kind::dict) return result;
    const Map flags = map(arguments[flags_at]->items);
    const auto is_set = [&](const char* flag) {
      return flags.contains(flag) && flags.at(flag) == Value(true);
    };
    return is_set("conj") || is_set("neg") ? resolved(result, is_set("conj"), is_set("neg"))
                                           : result;
  }

  std::optional<Value> sparse(Arguments arguments) {
    const PickleNode& layout = *arguments[0];
    const Arguments data = arguments[1]->items;
    const bool is_coo = layout.kind == Kind::call &&
                        layout.items[PickleNode::arguments]->items.size() == 1 &&
                        layout.items[PickleNode::arguments]->items[0]->text == "torch.sparse_coo";
    if (!is_coo || arguments[1]->kind != Kind::tuple || data.size() < 3) return std::nullopt;
    const SparseParts parts{value(*data[0]), value(*data[1]),
                            data.size() > 3 && data[3]->integer != 0};
    if (!parts.indices.is<Stored>() || !parts.values.is<Stored>()) return std::nullopt;
    return make_sparse(dimensions(data[2]), parts);
  }

  // As the argument of a function that is not understood, such as a quantized tensor's.
  Value bare_storage(const PickleNode& node) {
    const StorageId id = storage_id(node);
    const StorageBytes storage = storages_(id.key);
    const auto count = static_cast<std::int64_t>(storage.block.size / c10::elementSize(id.dtype));
    return marker("storage",
                  {std::string(id.class_name),
                   Stored(std::make_shared<StoredTensor>(StoredTensor{
                       id.dtype, {}, {count}, {1}, storage.payload, storage.block.offset}))});
  }

  const StorageLookup& storages_;
  ElementReader elements_;
};

}  // namespace

StorageId storage_id(const PickleNode& persistent) {
  const PickleNode& id = of_kind(of_kind(&persistent, Kind::persistent).items[0], Kind::tuple);
  if (id.items.size() < 5 || id.items[0]->text != "storage" ||
      (id.items.size() > 5 && id.items[5]->kind != Kind::none)) {
    fail(Code::unsupported, "the pickle refers to something other than a whole storage");
  }
  const std::string_view name = of_kind(id.items[1], Kind::global).items[1]->text;
  const auto* const known =
      std::ranges::find(kStorageClasses, name, &decltype(kStorageClasses)::value_type::first);
  if (known == kStorageClasses.end() && name != "UntypedStorage" && !name.starts_with('Q')) {
    fail(Code::unsupported, "the storage class ", name.substr(0, 40), " is unknown");
  }
  const at::ScalarType other = name == "QInt32Storage" ? at::kInt : at::kByte;
  return {name, of_kind(id.items[2], Kind::string).text,
          known == kStorageClasses.end() ? other : known->second};
}

StorageBytes no_storages(std::string_view /*key*/) {
  fail(Code::bad_format, "its metadata holds a tensor");
}

Value value_of_pickle(const PickleNode& root, const StorageLookup& storages) {
  return Converter(storages).value(root);
}

}  // namespace optstate::detail
