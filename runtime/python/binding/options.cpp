#include "python/binding/options.hpp"

#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>

#include "formats/huggingface/folder_writer.hpp"
#include "optstate/ranks.hpp"
#include "python/binding/storage.hpp"

namespace optstate::python {
namespace {

// In the order of their values.
std::vector<std::string> choices_of(LoadMode /*unused*/) {
  return {"automatic", "direct", "map", "in_place"};
}
std::vector<std::string> choices_of(OptionPolicy /*unused*/) {
  return {"take_saved", "keep_live", "require_equal"};
}
std::vector<std::string> choices_of(FileFormat /*unused*/) {
  return {"automatic", "optstate", "torch", "safetensors", "dcp", "libtorch"};
}
std::vector<std::string> choices_of(OtherRanks /*unused*/) {
  return {"refuse", "keep_live", "first"};
}

template <class T>
void convert(py::handle given, const std::string& name, T& out) {
  if constexpr (std::is_enum_v<T>) {
    const std::vector<std::string> choices = choices_of(out);
    const auto found = std::ranges::find(choices, std::string(py::str(given)));
    if (found == choices.end())
      throw py::value_error(c10::str(name, " is ", std::string(py::repr(given)),
                                     ", expected one of ", c10::Join(", ", choices)));
    out = static_cast<T>(found - choices.begin());
  } else {
    out = given.cast<T>();
  }
}

void convert(py::handle given, const std::string& name, Dict<OptionPolicy>& out) {
  for (const auto& [key, policy] : py::dict(py::reinterpret_borrow<py::object>(given)))
    convert(policy, name + "[" + std::string(py::repr(key)) + "]", out[key.cast<std::string>()]);
}

void convert(py::handle given, const std::string& /*name*/, Progress& out) {
  if (given.is_none()) return;
  if (!py::isinstance<py::function>(given)) throw py::cast_error();
  out = [report = share(py::reinterpret_borrow<py::object>(given))](std::uint64_t done,
                                                                    std::uint64_t total) {
    return with_gil([&] { return (*report)(done, total).ptr() != Py_False; });
  };
}

void convert(py::handle given, const std::string& /*name*/, Renames& out) {
  for (const auto& [how, from, to] :
       given.cast<std::vector<std::tuple<std::string, std::string, std::string>>>())
    out.push_back(how == "drop" ? Rename::drop(from)
                                : (how == "pattern" ? Rename::pattern : Rename::prefix)(from, to));
}

void convert(py::handle given, const std::string& /*name*/, std::optional<at::ScalarType>& out) {
  if (given.is_none()) return;
  if (!THPDtype_Check(given.ptr())) throw py::cast_error();
  out = reinterpret_cast<THPDtype*>(given.ptr())->scalar_type;
}

// The only unsigned option is a size.
void convert(py::handle given, const std::string& name, std::uint64_t& out) {
  detail::naming_action(name, [&] { out = detail::parse_shard_size(py::str(given)); });
}

void convert(py::handle given, const std::string& /*name*/, std::optional<MeshRank>& out) {
  const auto [rank, size] = given.cast<std::pair<int, int>>();
  out = {rank, size};
}

void convert(py::handle given, const std::string& name,
             decltype(LoadOptions::on_other_ranks)& out) {
  if (!py::isinstance<py::function>(given)) return convert(given, name, out.emplace<OtherRanks>());
  out = [deal = share(py::reinterpret_borrow<py::object>(given))](const std::vector<Value>& all) {
    return with_gil([&] {
      try {
        return value_of((*deal)(object_of(List(all.begin(), all.end()), {})), {});
      } catch (const py::error_already_set& error) {
        pass_on_signal(error);
        detail::fail(Code::bad_value, "on_other_ranks raised ",
                     std::string(py::repr(error.value())));
      }
    });
  };
}

template <class Options, class Field>
void for_each_field(Options& options, const Field& field) {
  field("max_threads", options.max_threads);
  field("progress", options.progress);
  if constexpr (requires { options.ranks; }) field("ranks", options.ranks);
  if constexpr (requires { options.format; }) field("format", options.format);
  if constexpr (requires { options.compress; }) field("compress", options.compress);
  if constexpr (requires { options.mode; }) {
    field("mode", options.mode);
    field("verify_payload", options.verify_payload);
    field("key", options.key);
  }
  if constexpr (std::same_as<Options, SaveOptions>) {
    field("groups", options.groups);
    field("allow_replica_drift", options.allow_replica_drift);
    field("overlap", options.overlap);
    field("score", options.score);
  }
  if constexpr (std::same_as<Options, detail::ExportSettings>) {
    field("dtype", options.dtype);
    field("max_shard_size", options.max_shard_size);
    field("config", options.config);
    field("generation_config", options.generation_config);
    field("tied_on_loading", options.tied_on_loading);
    field("allow_replica_drift", options.allow_replica_drift);
  }
  if constexpr (std::same_as<Options, LoadOptions>) {
    field("dry_run", options.dry_run);
    field("allow_missing", options.allow_missing);
    field("allow_unexpected", options.allow_unexpected);
    field("allow_regrouping", options.allow_regrouping);
    field("allow_casts", options.allow_casts);
    field("allow_first_rank_values", options.allow_first_rank_values);
    field("require_same_fields", options.require_same_fields);
    field("policies", options.policies);
    field("default_policy", options.default_policy);
    field("shape_policies", options.shape_policies);
    field("default_shape_policy", options.default_shape_policy);
    field("renames", options.renames);
    field("names", options.names);
    field("by_position", options.by_position);
    field("step", options.step);
    field("skip", options.skip);
    field("allow_changes", options.allow_changes);
    field("per", options.per);
    field("on_other_ranks", options.on_other_ranks);
  }
}

}  // namespace

template <class Options>
HeldOptions<Options> options_from(const py::dict& keywords, const py::object& storage) {
  HeldOptions<Options> options{{}, storage_of(storage)};
  options.storage = options.owned_storage.get();
  std::vector<std::string> known{"storage_options"};  // It has gone into the storage.
  for_each_field<Options>(options, [&](const char* name, auto& field) {
    known.emplace_back(name);
    try {
      if (keywords.contains(name)) convert(keywords[name], name, field);
    } catch (const py::cast_error&) {
      throw py::type_error(c10::str(name, " cannot be ", std::string(py::repr(keywords[name]))));
    }
  });
  for (const auto& [name, value] : keywords) {
    if (std::ranges::count(known, name.template cast<std::string>()) == 0)
      throw py::type_error(c10::str("there is no option ", std::string(py::repr(name)),
                                    "; there are ", c10::Join(", ", known)));
  }
  return options;
}

template HeldOptions<LoadOptions> options_from(const py::dict&, const py::object&);
template HeldOptions<SaveOptions> options_from(const py::dict&, const py::object&);
template HeldOptions<detail::ExportSettings> options_from(const py::dict&, const py::object&);
template HeldOptions<ReadOptions> options_from(const py::dict&, const py::object&);
template HeldOptions<WriteOptions> options_from(const py::dict&, const py::object&);

}  // namespace optstate::python
