#include "python/binding/schemas.hpp"

#include <pybind11/stl.h>

#include "formats/layouts/python_layout.hpp"
#include "python/binding/paths.hpp"
#include "schema/carry.hpp"
#include "schema/load_schema.hpp"
#include "schema/open_schema.hpp"

namespace optstate::python {
namespace {

py::tuple load_with_warnings(const std::filesystem::path& path, std::string kind,
                             std::vector<std::filesystem::path> directories,
                             const py::object& migrate, const py::object& predicate) {
  SchemaOptions options{std::move(kind), std::move(directories)};
  if (!migrate.is_none()) {
    options.migrate = [call = share(migrate)](StateDict& state) {
      detail::StateTable table = detail::table_of(std::move(state));
      const std::int64_t version = table.version;
      edit_in_python(table, [&](const py::object& envelope) { return (*call)(envelope, version); });
      state = state_dict_of(table);
    };
  }
  if (!predicate.is_none()) {
    options.predicate = [call = share(predicate)](const at::Tensor& param, const Map& group,
                                                  const Map& state) {
      return with_gil([&] {
        const py::object fault =
            (*call)(object_of(param, {}), object_of(group, {}), object_of(state, {}));
        return fault.cast<std::optional<std::string>>();
      });
    };
  }
  std::string warnings;
  const Schema schema = detail::read_schema_file(path, options, warnings);
  return py::make_tuple(schema, py::bytes(warnings));
}

}  // namespace

Schema schema_of_kind(py::handle kind, const std::vector<std::string>& option_keys) {
  return py::isinstance<Schema>(kind)
             ? kind.cast<Schema>()
             : *detail::schema_or_open(kind.cast<std::string>(), option_keys);
}

detail::StateTable state_of_envelope(py::handle envelope) {
  Value value = value_of(envelope, {});
  if (!detail::is_python_optimizer(value))
    detail::fail(Code::unsupported,
                 "its state_dict(), after any hooks, is not {'state': ..., 'param_groups': ...}");
  return detail::from_python(std::move(value.as<Map>()));
}

void edit_in_python(detail::StateTable& state, const std::function<py::object(py::object)>& edit) {
  detail::StateTable edited =
      with_gil([&] { return state_of_envelope(edit(object_of(detail::to_python(state), {}))); });
  if (state.has_names && !edited.has_names)
    detail::fail(Code::missing, "a hook or a migration removed param_names");
  for (std::size_t row = 0; row < edited.size(); ++row) {
    const std::size_t before = state.find(edited.name(row), row);
    if (before == detail::kNoRow) continue;
    if (const auto param = state.layout(before).info()) edited.set_layout(row, *param);
    if (!state.aliases(before).empty()) edited.details[row].aliases = state.details[before].aliases;
  }
  edited.kind = state.kind;
  edited.version = state.version;
  edited.has_membership = state.has_membership;
  state = std::move(edited);
}

void bind_schemas(py::module_& module) {
  py::class_<Schema>(module, "Schema", py::module_local())
      .def_property_readonly("kind", &Schema::kind)
      .def_property_readonly("version", &Schema::version);
  module.def("load_schema", load_with_warnings);
  module.def("gathered_state", [](py::handle state, py::handle kind, py::handle options,
                                  py::handle wide, const std::string& name, py::handle old,
                                  py::handle next, py::handle sources, std::int64_t dim) {
    detail::StateTable table;
    Map gathered;
    detail::naming_action("cannot replace " + name, [&] {
      const Schema schema = schema_of_kind(kind);
      table.global = value_of(wide, {}).as<Map>();
      table.groups.push_back({.options = value_of(options, {}).as<Map>()});
      detail::Findings ignored;
      gathered = detail::gathered_state(value_of(state, detail::Trail(name)).as<Map>(), schema,
                                        detail::global_of(table, detail::rules_of(schema), ignored),
                                        table.groups[0].options, name, tensor_of(old),
                                        tensor_of(next), tensor_of(sources), dim);
    });
    return object_of(gathered, {});
  });
  module.def("schema_kinds", schema_kinds);
  module.def("is_wrapper", [](py::handle kind) {
    return detail::rules_of(schema_of_kind(kind)).spec.wrapper.has_value();
  });
  module.def("settings_of", [](py::handle kind) {
    const Schema schema = schema_of_kind(kind);
    std::vector<std::string> keys;
    for (const detail::FieldRules& field : detail::rules_of(schema).global.fields) {
      if (field.spec.setting) keys.push_back(field.wire.key);
    }
    return keys;
  });
}

}  // namespace optstate::python
