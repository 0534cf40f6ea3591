// Paths as arguments and results. PyTorch 2.7's copy of pybind11 lacks its own header for them.
#pragma once

#include <pybind11/pybind11.h>

#include <filesystem>

template <>
struct pybind11::detail::type_caster<std::filesystem::path> {
  PYBIND11_TYPE_CASTER(std::filesystem::path, const_name("os.PathLike"));

  bool load(handle given, bool /*convert*/) {
    PyObject* encoded = nullptr;
    if (PyUnicode_FSConverter(given.ptr(), static_cast<void*>(&encoded)) == 0) {
      PyErr_Clear();
      return false;
    }
    value = std::string(reinterpret_steal<bytes>(encoded));
    return true;
  }

  static handle cast(const std::filesystem::path& path, return_value_policy /*policy*/,
                     handle /*parent*/) {
    const object text = module_::import("os").attr("fsdecode")(bytes(path.native()));
    return module_::import("pathlib").attr("Path")(text).release();
  }
};
