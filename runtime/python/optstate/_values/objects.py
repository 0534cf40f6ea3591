"""Objects that the runtime has no kind for, described as pickle would.

A file can name any class, so only those known to be harmless are ever called, and a save refuses
what a load would.
"""

import importlib
import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum, Flag
from typing import Any, cast

import torch

from .classes import (
    HARMLESS,
    NAMESPACES,
    declared_class,
    imported_class,
    is_dataclass_object,
    listed,
    merged,
    name_of,
    set_attributes,
    values_within,
)
from .dtensor import is_dtensor, local_of
from .numpy_generators import is_numpy_generator
from .subclasses import (
    REBUILD,
    WRAPPER,
    Named,
    class_with_parts,
    has_parts,
    pickled_state,
    put_together,
)

_MARKER = "optstate"
_REFERENCE, _CALL, _INSTANCE = range(3)
_LAYOUT = ("torch.serialization", "_get_layout")
_NUMPY = {"dtype", "ndarray", "scalar", "_reconstruct"}


@dataclass
class Described:
    module: str
    name: str
    form: int
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] | None = None


def _is_numpy(module: str, name: str) -> bool:
    return module.split(".")[0] == "numpy" and name in _NUMPY


def _is_enum(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Enum)


def _known_enum(module: str, name: str) -> Any:
    found = imported_class(module, name, Enum) or declared_class(module, name)
    return found if _is_enum(found) and found.__members__ else None


def _member(enum: Any, value: Any) -> Enum:
    """Calling the class would run its _missing_() on what the file holds."""
    for member in enum.__members__.values():
        if member.value == value:
            return cast(Enum, member)
    if issubclass(enum, Flag) and type(value) is int:
        return cast(Enum, vars(Flag)["_missing_"].__func__(enum, value))
    raise ValueError(f"is {value!r}, which no member of {enum.__qualname__} has as its value")


def _known_dataclass(module: str, name: str) -> Any:
    """One that is nothing but its attributes. A listed one is built as pickle would build it."""
    found = declared_class(module, name) or imported_class(module, name)
    if not is_dataclass(found) or listed(module, name) or found.__new__ is not object.__new__:
        return None
    # The dataclasses module itself gives a __setstate__() to a frozen class with slots.
    hooks = (getattr(found, hook, fields) for hook in ("__setstate__", "__getattr__", "__del__"))
    return found if all(hook.__module__ == "dataclasses" for hook in hooks) else None


def _require_inert(maker: Any, arguments: tuple[Any, ...]) -> None:
    """str(), list() and the like would run the methods of an object that they were given."""
    if maker in (set, frozenset, Counter) and all(type(a) in (list, dict) for a in arguments):
        return
    for item in values_within(arguments) if maker in HARMLESS and maker is not slice else ():
        if has_parts(item) or is_dataclass_object(item) or isinstance(item, (Enum, *NAMESPACES)):
            raise TypeError(f"calls {maker.__name__}() on a {type(item).__name__}")


def _dataclass_with(cls: type, state: Any) -> Any:
    """Without its __init__() or __setstate__(). pickle has three forms for the attributes."""
    names = [each.name for each in fields(cls)]
    if isinstance(state, list):
        state = dict(zip(names, state, strict=True))
    value: Any = object.__new__(cls)
    set_attributes(value, merged(state))
    if absent := [name for name in names if not hasattr(value, name)]:
        raise ValueError(f"is a {cls.__qualname__} that was saved without {', '.join(absent)}")
    return value


def _trusted(module: str, name: str) -> Any:
    if _is_numpy(module, name):
        return None  # It is never called, nor handed to anything that might call it.
    if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
        return vars(torch)[name]
    if enum := _known_enum(module, name):
        return enum
    if (module, name) == _LAYOUT:
        raise TypeError("holds a sparse tensor in a compressed layout; only COO is read")
    if known := listed(module, name):
        return known
    raise TypeError(
        f"holds {module}.{name}, which a load will not call unless it is listed with "
        "torch.serialization.add_safe_globals(); an enum, a plain dataclass, or a tensor subclass "
        "that declares its parts need only be imported"
    )


def _describe_tensor(tensor: torch.Tensor) -> Described | torch.Tensor:
    if is_dtensor(tensor):
        return _describe_tensor(local_of(tensor))
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return tensor
    if not has_parts(tensor):
        raise TypeError(
            f"is a {type(tensor).__name__}; a subclass of Tensor is saved only if it declares its "
            "parts with __tensor_flatten__()"
        )
    state = pickled_state(tensor)
    cls = Described(*name_of(type(tensor)), _REFERENCE)
    strided = Described(*_LAYOUT, _CALL, ("torch.strided",))
    layout = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), strided)
    # A file's tensors are on the CPU.
    wrapper = (cls, tensor.dtype, *layout, torch.device("cpu"), False)
    maker = Described(WRAPPER.module, WRAPPER.name, _REFERENCE)
    return Described(REBUILD.module, REBUILD.name, _CALL, (maker, cls, wrapper, state))


def refuse_shard(value: object) -> None:
    if isinstance(value, torch.Tensor) and is_dtensor(value):
        raise TypeError("is a DTensor; save it in a Checkpoint, or write its full_tensor()")


def describe(value: Any) -> Described | torch.Tensor:
    if isinstance(value, Described):
        return value
    if isinstance(value, torch.Tensor):
        return _describe_tensor(value)
    if type(value) is int:
        digits = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
        return Described(_MARKER, "integer", _CALL, (digits,))
    if type(value) is dict:
        return Described(_MARKER, "dict", _CALL, entries=value)
    if type(value) is str:
        raise TypeError("is a string that is not valid Unicode")
    if type(value) is bytearray:
        return Described("builtins", "bytearray", _CALL, (bytes(value),))
    if isinstance(value, Enum):
        _member(_trusted(*name_of(type(value))), value.value)
        return Described(*name_of(type(value)), _CALL, (value.value,))
    is_generator = is_numpy_generator(value) or isinstance(value, torch.Generator | random.Random)
    if is_generator and not listed(*name_of(type(value))):
        raise TypeError("is a random generator; add it as an entry of its own")
    if isinstance(value, torch.dtype):
        return Described("torch", str(value).removeprefix("torch."), _REFERENCE)
    if callable(value) and hasattr(value, "__qualname__"):
        _trusted(value.__module__, value.__qualname__)
        return Described(value.__module__, value.__qualname__, _REFERENCE)
    maker, arguments, state, items, entries = (*value.__reduce_ex__(2), None, None, None)[:5]
    form = _CALL
    if maker.__name__ == "__newobj__":
        form, maker, arguments = _INSTANCE, arguments[0], arguments[1:]
    if form == _INSTANCE and _known_dataclass(*name_of(maker)):
        return Described(*name_of(maker), form, state=state)
    _trusted(*name_of(maker))
    if _is_numpy(maker.__module__, maker.__qualname__) and maker.__name__ == "dtype":
        _numpy_dtype(arguments, state)
    pairs = None if entries is None else dict(entries)
    return Described(
        maker.__module__, maker.__qualname__, form, arguments, state, [*(items or ())], pairs
    )


def _numpy_dtype(arguments: tuple[Any, ...], state: Any) -> Any:
    dtype = importlib.import_module("numpy").dtype(str(arguments[0]))
    if dtype.kind not in "biufcSU":
        raise TypeError(f"holds NumPy data of dtype {dtype}; only numbers and text are saved")
    return dtype.newbyteorder(state[1])


def _rebuild_numpy(name: str, arguments: tuple[Any, ...], state: Any) -> Any:
    """Without NumPy's own constructors, which trust what they are given."""
    numpy = importlib.import_module("numpy")
    if name == "dtype":
        return _numpy_dtype(arguments, state)
    if name == "scalar":
        return numpy.frombuffer(arguments[1], arguments[0])[0]
    _, shape, dtype, is_fortran, data = state
    return numpy.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C").copy("K")


def _set_state(value: Any, state: Any) -> None:
    if hasattr(value, "__setstate__"):
        value.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(value).update(attributes)
    for name, item in slots.items():
        setattr(value, name, item)


def rebuild(
    module: str,
    name: str,
    form: int,
    arguments: tuple[Any, ...],
    state: Any,
    items: list[Any],
    entries: Iterable[tuple[Any, Any]],
) -> Any:
    if (module, name) == (_MARKER, "integer"):
        return int.from_bytes(arguments[0], "little", signed=True)
    if (module, name) == (_MARKER, "dict"):
        return dict(entries)
    if (module, name) == ("builtins", "bytearray") and form == _CALL:
        return bytearray(memoryview(arguments[0]))
    if (module, name) == ("builtins", "getattr") and arguments and _is_enum(arguments[0]):
        return arguments[0].__members__[arguments[1]]  # As some Pythons pickle a member.
    if (module, name) == _LAYOUT and arguments == ("torch.strided",):
        return torch.strided
    if (named := Named(module, name)) == REBUILD and form == _CALL:
        return put_together(*arguments)
    is_for_tensor = named == WRAPPER or (
        class_with_parts(module, name) and not listed(module, name)
    )
    if form == _REFERENCE and is_for_tensor:
        return named
    if form == _INSTANCE and (cls := _known_dataclass(module, name)):
        return _dataclass_with(cls, state)
    maker = _trusted(module, name)
    if form == _REFERENCE:
        return maker
    if _is_numpy(module, name):
        return _rebuild_numpy(name, arguments, state)
    if _is_enum(maker):
        return _member(maker, arguments[0])
    _require_inert(maker, arguments)
    value = maker(*arguments) if form == _CALL else maker.__new__(maker, *arguments)
    for item in items:
        value.append(item)
    for key, item in entries:
        value[key] = item
    if state is not None:
        _set_state(value, state)
    return value
