"""Which classes a file may name. Nothing is ever imported on a file's word."""

import argparse
import collections
import dataclasses
import itertools
import pathlib
import sys
import types
import typing
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from typing import Any
from weakref import WeakValueDictionary

import torch

NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_PLAIN = {int, float, str}
HARMLESS: list[Any] = [
    *(bool, int, float, complex, str, tuple, list, dict, set, frozenset, slice),
    *(collections.OrderedDict, collections.defaultdict, collections.Counter, collections.deque),
    *(torch.Size, torch.device, *NAMESPACES),
]
# Python 3.13 has them in pathlib._local. A WindowsPath cannot be made on this system.
_PATHS = {
    "PosixPath": pathlib.PosixPath,
    "PurePosixPath": pathlib.PurePosixPath,
    "WindowsPath": pathlib.PureWindowsPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}
_declared: WeakValueDictionary[tuple[str, str], type] = WeakValueDictionary()


def name_of(known: object) -> tuple[str, str]:
    return getattr(known, "__module__", ""), getattr(known, "__qualname__", "")


def qualified_name(value: object) -> str:
    """Of its class."""
    return ".".join(name_of(type(value)))


def is_a(value: object, name: str, package: str | None = None) -> bool:
    """By name, so that the package is not imported. Without one, the class may be from any."""
    classes = type(value).__mro__ if package is None or package in sys.modules else ()
    return any(
        c.__name__ == name and package in (None, c.__module__.split(".")[0]) for c in classes
    )


def is_numpy_generator(value: object) -> bool:
    random = sys.modules.get("numpy.random")
    return random is not None and (
        value is random
        or isinstance(value, random.RandomState | random.Generator | random.BitGenerator)
    )


def is_dataclass_object(value: object) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def attributes_in(value: Any) -> dict[str, Any]:
    """Those of a namespace, or the fields of a dataclass that are set. Nothing else has any."""
    if is_dataclass_object(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return dict(vars(value)) if isinstance(value, NAMESPACES) else {}


def merged(state: Any) -> dict[str, Any]:
    """The attributes in a pickled state, which has slots apart if there are any."""
    plain, slots = state if isinstance(state, tuple) else (state, None)
    return {**(plain or {}), **(slots or {})}


def set_attributes(value: object, attributes: dict[str, Any]) -> None:
    """With none of its class's code."""
    for name, item in attributes.items():
        if isinstance(slot := getattr(type(value), name, None), types.MemberDescriptorType):
            slot.__set__(value, item)
        else:
            vars(value)[name] = item


def values_within(value: object) -> Iterator[Any]:
    """The value, and all that it holds at any depth, but for plain numbers and text."""
    pending: list[Any] = [value]
    seen = set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, dict):
            held: Iterable[Any] = itertools.chain(value, value.values())
        elif isinstance(value, list | tuple | set | frozenset | collections.deque):
            held = value
        else:
            held = attributes_in(value).values()
        pending += [item for item in held if type(item) not in _PLAIN]


def declare_classes_of(entry: object) -> None:
    """Lets a load find an entry's dataclasses and enums, though they are local or have moved."""
    pending: list[Any] = list(set(map(type, values_within(entry))))
    seen = set()
    while pending:
        pending += typing.get_args(cls := pending.pop())
        if not isinstance(cls, type) or cls in seen:
            continue
        seen.add(cls)
        if issubclass(cls, Enum) or dataclasses.is_dataclass(cls):
            _declared[name_of(cls)] = cls
        if dataclasses.is_dataclass(cls):
            pending += (field.type for field in dataclasses.fields(cls))
            # Some annotations mean something only to a type checker.
            with suppress(NameError, AttributeError, TypeError, SyntaxError):
                pending += typing.get_type_hints(cls).values()


def declared_class(module: str, name: str) -> Any:
    """A class is the same in another module, as when a script is imported and not run."""
    if exact := _declared.get((module, name)):
        return exact
    namesakes = [cls for (_, own), cls in _declared.items() if own == name]
    return namesakes[0] if len(namesakes) == 1 and not imported_class(module, name) else None


def imported_class(module: str, name: str, base: type = object) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and issubclass(found, base) else None


def listed(module: str, name: str) -> Any:
    """What is harmless to call, or what the program has told PyTorch to be so."""
    if module in ("pathlib", "pathlib._local") and name in _PATHS:
        return _PATHS[name]
    for entry in [*HARMLESS, *torch.serialization.get_safe_globals()]:
        known, alias = entry if isinstance(entry, tuple) else (entry, None)
        if name_of(known) == (module, name) or alias == f"{module}.{name}":
            return known
    return None
