"""NumPy's arrays and scalars, without its constructors, which trust what they are given."""

import importlib
import sys
from typing import Any

from .registry import REFERENCE, Codec, Described, pickled, register


def _is_numpy(saved: Described) -> bool:
    makers = ("dtype", "ndarray", "scalar", "_reconstruct")
    return saved.module.split(".")[0] == "numpy" and saved.name in makers


def _dtype(saved: Described) -> object:
    dtype = importlib.import_module("numpy").dtype(str(saved.arguments[0]))
    if dtype.kind not in "biufcSU":
        raise TypeError(f"holds NumPy data of dtype {dtype}; only numbers and text are saved")
    return dtype.newbyteorder(saved.state[1])


def _describe(value: object) -> Any:
    numpy = sys.modules.get("numpy")
    is_data = numpy and isinstance(value, numpy.ndarray | numpy.generic | numpy.dtype)
    if not (is_data or isinstance(value, type)) or not _is_numpy(described := pickled(value)):
        return NotImplemented
    if is_data and described.name == "dtype":
        _dtype(described)
    return described


def _rebuild(saved: Described) -> object:
    if not _is_numpy(saved):
        return NotImplemented
    if saved.form == REFERENCE:
        return None  # It is never called, nor handed to anything that might call it.
    if saved.name == "dtype":
        return _dtype(saved)
    numpy = importlib.import_module("numpy")
    if saved.name == "scalar":
        return numpy.frombuffer(saved.arguments[1], saved.arguments[0])[0]
    _, shape, dtype, is_fortran, data = saved.state
    return numpy.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C").copy("K")


register(Codec(_describe, _rebuild))
