#pragma once

#include <c10/util/intrusive_ptr.h>
#include <pybind11/pybind11.h>

namespace optstate::python {

/// The C++ object of one of PyTorch's Python classes, such as a store. Unlike a cast, this works
/// if that build of PyTorch has another version of pybind11, as conda's does.
template <class T>
c10::intrusive_ptr<T> held_by(pybind11::handle object) {
  void* const held =
      pybind11::detail::try_raw_pointer_ephemeral_from_cpp_conduit(object, &typeid(T));
  if (held == nullptr)
    throw pybind11::type_error("cannot use " + std::string(pybind11::repr(object)) +
                               "; if it is PyTorch's, build optstate from source");
  return c10::intrusive_ptr<T>::reclaim_copy(static_cast<T*>(held));
}

}  // namespace optstate::python
