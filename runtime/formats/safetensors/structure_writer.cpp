// Writes text at once, since a tree of JSON would take many times the header's cap to reach it.
#include <bit>
#include <cmath>

#include "formats/element_reader.hpp"
#include "formats/safetensors/json_structure.hpp"
#include "state/limits.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

class StructureWriter {
 public:
  explicit StructureWriter(const TensorNamer& name_tensor) : name_tensor_(name_tensor) {}

  std::string run(const Document& document) && {
    put("{\"version\":", kStructureVersion).put(",\"entries\":");
    array(document, [&](const auto& item, std::size_t) {
      const auto* const state = std::get_if<StateTable>(&item.second);
      put("{\"name\":", item.first).put(state ? ",\"optimizer\":" : ",\"value\":");
      state ? optimizer(state_dict_of(*state), item.first)
            : value(std::get<Value>(item.second), item.first, 0);
      put("}");
    });
    return std::move(out_) + "}";
  }

 private:
  static std::string under(const std::string& parent, const std::string& child) {
    return parent.empty() ? child : parent + "." + child;
  }

  StructureWriter& put(std::string_view text) {
    require_room_in_header(out_.size() + text.size());
    out_ += text;
    return *this;
  }
  StructureWriter& put(std::string_view before, const Json& json) {
    return put(before).put(json.dump());
  }

  template <class Items, class Write>
  void array(const Items& items, const Write& write) {
    require_room_in_header(out_.size() + (2 * items.size()));
    put("[");
    std::size_t i = 0;
    for (const auto& item : items) {
      if (i > 0) out_ += ',';
      write(item, i++);
    }
    put("]");
  }

  void optimizer(const StateDict& state, const std::string& name) {
    put("{\"kind\":", state.kind).put(",\"version\":", state.version);
    put(",\"has_membership\":", state.has_membership).put(",\"has_names\":", state.has_names);
    put(",\"params\":").array(state.params, [&](const auto& item, std::size_t) {
      const ParamState& param = item.second;
      put("{\"name\":", item.first).put(",\"state\":").map(param.state, under(name, item.first), 0);
      if (!param.aliases.empty()) put(",\"aliases\":", param.aliases);
      if (param.shape) put(",\"shape\":", *param.shape);
      if (param.dtype) put(",\"dtype\":", dtype_name(*param.dtype));
      put("}");
    });
    put(",\"groups\":").array(state.groups, [&](const ParamGroup& group, std::size_t i) {
      put("{\"params\":", group.params).put(",\"options\":");
      map(group.options, under(name, c10::str("param_groups.", i)), 0);
      put("}");
    });
    put(",\"global\":").map(state.global, under(name, "global"), 0);
    put("}");
  }

  void tensor(const Value& v, const std::string& name) {
    const TensorInfo info = *info_of(v);
    if (info.sparse) {
      const SparseParts parts = sparse_parts(v);
      put("{\"sparse\":", info.shape.vec()).put(",\"coalesced\":", parts.coalesced);
      put(",\"indices\":").tensor(parts.indices, under(name, "indices"));
      put(",\"values\":").tensor(parts.values, under(name, "values"));
    } else {
      put("{\"tensor\":", name_tensor_(v, name)).put(",\"dtype\":", dtype_name(info.dtype));
      if (const auto strides = strides_to_record(v); !strides.empty())
        put(",\"strides\":", strides);
    }
    put("}");
  }

  void value(const Value& v, const std::string& name, int depth) {
    if (depth > kMaxDepth) fail(Code::limit, "values nest more than ", kMaxDepth, " deep");
    if (info_of(v)) {
      tensor(v, name);
    } else if (const auto* flag = v.get_if<bool>()) {
      put(*flag ? "true" : "false");
    } else if (const auto* whole = v.get_if<std::int64_t>()) {
      put(std::to_string(*whole));
    } else if (const auto* real = v.get_if<double>()) {
      put("", std::isfinite(*real) ? Json(*real)
                                   : Json{{"float_bits", std::bit_cast<std::int64_t>(*real)}});
    } else if (const auto* text = v.get_if<std::string>()) {
      require_room_in_header(out_.size() + text->size());
      put("", *text);
    } else if (const auto* bytes = v.get_if<Bytes>()) {
      put("{\"bytes\":").array(bytes->data, [&](unsigned char byte, std::size_t) {
        put(std::to_string(byte));
      });
      put("}");
    } else if (const auto* list = v.get_if<List>()) {
      items(*list, name, depth);
    } else if (const auto* tuple = v.get_if<Tuple>()) {
      put("{\"tuple\":").items(*tuple, name, depth).put("}");
    } else if (const auto* entries = v.get_if<Map>()) {
      map(*entries, name, depth);
    } else if (const auto* foreign = v.get_if<Object>()) {
      put("{\"object\":").object(*foreign, name, depth).put("}");
    } else {
      put("null");
    }
  }

  StructureWriter& items(const std::vector<Value>& values, const std::string& name, int depth) {
    array(values, [&](const Value& item, std::size_t i) {
      value(item, under(name, std::to_string(i)), depth + 1);
    });
    return *this;
  }

  void map(const Map& entries, const std::string& name, int depth) {
    put("{\"dict\":").array(entries, [&](const Map::value_type& item, std::size_t) {
      const Key& key = item.first;
      put("", key.is_name() ? Json(key.name()) : Json(key.index())).put(",");
      value(item.second, under(name, key_text(key)), depth + 1);
    });
    if (entries.subclass) put(",\"class\":").object(*entries.subclass, name, depth);
    put("}");
  }

  StructureWriter& object(const Object& foreign, const std::string& name, int depth) {
    put("{\"module\":", foreign.module).put(",\"name\":", foreign.name);
    put(",\"form\":", static_cast<int>(foreign.form));
    put(",\"arguments\":").items(foreign.arguments, name, depth);
    put(",\"state\":").value(foreign.state, name, depth + 1);
    put(",\"items\":").items(foreign.items, name, depth);
    return put(",\"entries\":").items(foreign.entries, name, depth).put("}");
  }

  const TensorNamer& name_tensor_;
  std::string out_;
};

}  // namespace

void require_room_in_header(std::uint64_t size) {
  if (size > kLargestHeader)
    fail(Code::limit,
         "it holds more outside tensors than a safetensors header can; save it as .optstate");
}

std::string structure_of(const Document& document, const TensorNamer& name_tensor) {
  return StructureWriter(name_tensor).run(document);
}

}  // namespace optstate::detail
