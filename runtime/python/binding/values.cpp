#include "python/binding/values.hpp"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/python_variable.h>

#include "state/limits.hpp"

namespace optstate::python {
namespace {

using detail::Trail;

// What Value has no kind for goes through the package's codecs, whose refusals get a path here.
template <class... Arguments>
py::object call_codecs(const py::object& function, const Trail& trail, Arguments&&... arguments) {
  try {
    return function(std::forward<Arguments>(arguments)...);
  } catch (const py::error_already_set& error) {
    pass_on_signal(error);
    detail::raise(
        {.code = Code::unsupported, .path = trail.path(), .message = py::str(error.value())});
  }
}

// It borrows the text.
std::optional<detail::KeyView> plain_key(py::handle key) {
  Py_ssize_t size = 0;
  if (PyUnicode_CheckExact(key.ptr())) {
    if (const char* text = PyUnicode_AsUTF8AndSize(key.ptr(), &size))
      return detail::KeyView(std::string_view(text, size));
    PyErr_Clear();
  } else if (int overflow = 0; PyLong_CheckExact(key.ptr())) {
    const long long number = PyLong_AsLongLongAndOverflow(key.ptr(), &overflow);
    if (overflow == 0) return detail::KeyView(number);
  }
  return std::nullopt;
}

class ToValue {
 public:
  explicit ToValue(Subclasses tensors) : tensors_(tensors) {}

  Value value(py::handle object, const Trail& trail, int depth) const {
    if (depth > detail::kMaxDepth + 4)
      detail::fail(Code::limit, "values nest more than ", detail::kMaxDepth,
                   " deep, or contain themselves");
    PyObject* const raw = object.ptr();
    if (THPVariable_CheckExact(raw)) return THPVariable_Unpack(raw);
    if (raw == Py_None) return {};
    if (PyBool_Check(raw)) return raw == Py_True;
    if (PyFloat_CheckExact(raw)) return PyFloat_AS_DOUBLE(raw);
    if (const auto key = plain_key(object))
      return key->is_name ? Value(std::string(key->name)) : key->index;
    if (PyBytes_CheckExact(raw)) return Bytes{object.cast<std::string>()};
    if (PyTuple_CheckExact(raw)) return items<Tuple>(object, trail, depth);
    if (PyList_CheckExact(raw)) return items<List>(object, trail, depth);
    if (PyDict_CheckExact(raw)) {
      if (std::optional<Map> map = entries(object, trail, depth)) return std::move(*map);
    }
    if (tensors_ == Subclasses::keep && THPVariable_Check(raw)) return tensor_of(object);
    const py::object described =
        call_codecs(package().describe, trail, object, tensors_ == Subclasses::whole);
    return THPVariable_Check(described.ptr()) ? Value(tensor_of(described))
                                              : foreign(described, trail, depth);
  }

 private:
  template <class Sequence>
  Sequence items(py::handle sequence, const Trail& trail, int depth) const {
    Sequence out;
    out.reserve(py::len(sequence));
    for (const py::handle item : sequence)
      out.push_back(value(item, trail / out.size(), depth + 1));
    return out;
  }

  std::optional<Map> entries(py::handle dict, const Trail& trail, int depth) const {
    Map out;
    out.reserve(py::len(dict));
    for (const auto& [name, item] : py::reinterpret_borrow<py::dict>(dict)) {
      const auto key = plain_key(name);
      if (!key) return std::nullopt;
      out.insert(key->owned(), value(item, trail / *key, depth + 1));
    }
    return out;
  }

  // As the pickle reader has it: a dict subclass with plain keys is a Map.
  Value foreign(const py::object& described, const Trail& trail, int depth) const {
    Object object{described.attr("module").cast<std::string>(),
                  described.attr("name").cast<std::string>(),
                  static_cast<Object::Form>(described.attr("form").cast<int>()),
                  items<Tuple>(described.attr("arguments"), trail, depth),
                  value(described.attr("state"), trail, depth + 1),
                  items<List>(described.attr("items"), trail, depth)};
    const py::object pairs = described.attr("entries");
    if (pairs.is_none()) return object;
    if (std::optional<Map> map = entries(pairs, trail, depth)) {
      map->subclass = std::make_shared<const Object>(std::move(object));
      return std::move(*map);
    }
    for (const auto& [key, item] : py::reinterpret_borrow<py::dict>(pairs)) {
      object.entries.push_back(value(key, trail, depth + 1));
      object.entries.push_back(value(item, trail, depth + 1));
    }
    return object;
  }

  Subclasses tensors_;
};

py::object checked(PyObject* created, const Trail& trail) {
  if (created != nullptr) return py::reinterpret_steal<py::object>(created);
  const py::error_already_set error;
  detail::raise(
      {.code = Code::unsupported, .path = trail.path(), .message = py::str(error.value())});
}

py::object text_of(const std::string& text, const Trail& trail) {
  return checked(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogatepass"), trail);
}

py::list list_of(const std::vector<Value>& items, const Trail& trail) {
  py::list out;
  // A copy of a neighbour with the same keys shares them, and has them hashed already.
  const Map* last = nullptr;
  py::object last_dict;
  for (std::size_t i = 0; i < items.size(); ++i) {
    const Map* const map = items[i].get_if<Map>();
    const auto key_of = &Map::value_type::first;
    if (map == nullptr || map->subclass || last == nullptr ||
        !std::ranges::equal(*map, *last, {}, key_of, key_of)) {
      last = map != nullptr && !map->subclass ? map : nullptr;
      out.append(last_dict = object_of(items[i], trail / i));
      continue;
    }
    const py::object copy = checked(PyDict_Copy(last_dict.ptr()), trail);
    auto entry = map->begin();
    for (const auto& item : py::reinterpret_borrow<py::dict>(last_dict)) {
      copy[item.first] = object_of(entry->second, trail / i / entry->first);
      ++entry;
    }
    out.append(copy);
  }
  return out;
}

py::object rebuilt(const Object& object, const py::object& entries, const Trail& trail) {
  return call_codecs(package().rebuild, trail, text_of(object.module, trail),
                     text_of(object.name, trail), static_cast<int>(object.form),
                     py::tuple(list_of(object.arguments, trail)), object_of(object.state, trail),
                     list_of(object.items, trail), entries);
}

py::object dict_of(const Map& map, const Trail& trail) {
  py::dict out;
  for (const auto& [key, item] : map)
    out[key.is_name() ? text_of(key.name(), trail) : py::int_(key.index())] =
        object_of(item, trail / key);
  return map.subclass ? rebuilt(*map.subclass, checked(PyDict_Items(out.ptr()), trail), trail)
                      : py::object(out);
}

}  // namespace

Value value_of(py::handle object, const Trail& trail, Subclasses tensors) {
  return ToValue(tensors).value(object, trail, 0);
}

void read_row(py::handle state, detail::StateTable& table, std::size_t row) {
  const Trail trail(table.name(row));
  if (!PyDict_CheckExact(state.ptr()))
    return table.set_state(row, value_of(state, trail).as<Map>());
  c10::SmallVector<detail::KeyView, 8> keys;
  c10::SmallVector<py::handle, 8> items;
  for (const auto& [key, item] : py::reinterpret_borrow<py::dict>(state)) {
    const std::optional<detail::KeyView> plain = plain_key(key);
    if (!plain) return table.set_state(row, value_of(state, trail).as<Map>());
    keys.push_back(*plain);
    items.push_back(item);
  }
  const std::span<Value> cells = table.set_columns(row, table.add_columns(keys));
  for (std::size_t i = 0; i < cells.size(); ++i) cells[i] = value_of(items[i], trail / keys[i]);
}

void prefetch_states_after(const py::list& states, std::size_t row) {
  const auto visit = [&](std::size_t ahead, const auto& action) {
    PyObject* const state = PyList_GET_ITEM(states.ptr(), std::min(ahead, states.size() - 1));
    PyObject* item = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(state, &at, nullptr, &item) != 0;) action(item);
  };
  visit(row + detail::kLookAhead, [](PyObject* item) { __builtin_prefetch(item); });
  visit(row + (detail::kLookAhead / 2), [](PyObject* item) {
    if (THPVariable_CheckExact(item)) detail::prefetch(THPVariable_Unpack(item));
  });
}

py::object object_of(const Value& value, const Trail& trail) {
  if (const auto* tensor = value.get_if<at::Tensor>())
    return checked(THPVariable_Wrap(*tensor), trail);
  if (const auto* map = value.get_if<Map>()) return dict_of(*map, trail);
  if (const auto* flag = value.get_if<bool>()) return py::bool_(*flag);
  if (const auto* number = value.get_if<std::int64_t>()) return py::int_(*number);
  if (const auto* number = value.get_if<double>()) return py::float_(*number);
  if (const auto* text = value.get_if<std::string>()) return text_of(*text, trail);
  if (const auto* bytes = value.get_if<Bytes>()) return py::bytes(bytes->data);
  if (const auto* list = value.get_if<List>()) return list_of(*list, trail);
  if (const auto* tuple = value.get_if<Tuple>()) return py::tuple(list_of(*tuple, trail));
  const auto* const object = value.get_if<Object>();
  if (object == nullptr) return py::none();
  py::list pairs;
  for (std::size_t i = 0; i + 1 < object->entries.size(); i += 2)
    pairs.append(py::make_tuple(object_of(object->entries[i], trail),
                                object_of(object->entries[i + 1], trail)));
  return rebuilt(*object, pairs, trail);
}

at::Tensor tensor_of(py::handle object) {
  if (!THPVariable_Check(object.ptr())) throw py::type_error("expected a tensor");
  return THPVariable_Unpack(object.ptr());
}

py::tuple number_objects(const py::list& lists) {
  py::list distinct;
  py::list positions;
  ska::flat_hash_map<PyObject*, std::size_t> numbers;
  for (const py::handle each : lists) {
    const py::list items(py::reinterpret_borrow<py::object>(each));
    const py::list own(items.size());
    if (numbers.empty()) numbers.reserve(items.size());
    std::size_t next = 0;
    for (const py::handle item : items) {
      const auto [known, is_new] = numbers.emplace(item.ptr(), numbers.size());
      if (is_new) distinct.append(item);
      own[next++] = known->second;
    }
    positions.append(own);
  }
  return py::make_tuple(distinct, positions);
}

Shared share(py::object object) {
  return {new py::object(std::move(object)),
          [](py::object* held) { with_gil([&] { delete held; }); }};
}

}  // namespace optstate::python
