"""What no other codec takes. It must be harmless to call, or listed with PyTorch as being so."""

import random
from collections import Counter
from enum import Enum
from typing import Any

import torch

from .classes import (
    HARMLESS,
    NAMESPACES,
    is_dataclass_object,
    is_numpy_generator,
    listed,
    name_of,
    values_within,
)
from .registry import CALL, REFERENCE, Codec, Described, pickled, register
from .subclasses import has_parts


def _trusted(module: str, name: str) -> Any:
    if known := listed(module, name):
        return known
    raise TypeError(
        f"holds {module}.{name}, which a load will not call unless it is listed with "
        "torch.serialization.add_safe_globals(); an enum, a plain dataclass, or a tensor subclass "
        "that declares its parts need only be imported"
    )


def _require_inert(maker: Any, arguments: tuple[Any, ...]) -> None:
    """str(), list() and the like would run the methods of an object that they were given."""
    if maker in (set, frozenset, Counter) and all(type(a) in (list, dict) for a in arguments):
        return
    for item in values_within(arguments) if maker in HARMLESS and maker is not slice else ():
        if has_parts(item) or is_dataclass_object(item) or isinstance(item, (Enum, *NAMESPACES)):
            raise TypeError(f"calls {maker.__name__}() on a {type(item).__name__}")


def _describe(value: object) -> Described:
    is_generator = is_numpy_generator(value) or isinstance(value, torch.Generator | random.Random)
    if is_generator and not listed(*name_of(type(value))):
        raise TypeError("is a random generator; add it as an entry of its own")
    described = pickled(value)
    _trusted(*described.maker)
    return described


def _set_state(value: object, state: Any) -> None:
    if hasattr(value, "__setstate__"):
        value.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(value).update(attributes)
    for name, item in slots.items():
        setattr(value, name, item)


def _rebuild(saved: Described) -> object:
    maker, arguments = _trusted(*saved.maker), saved.arguments
    if saved.form == REFERENCE:
        return maker
    _require_inert(maker, arguments)
    value = maker(*arguments) if saved.form == CALL else maker.__new__(maker, *arguments)
    for item in saved.items:
        value.append(item)
    for key, item in (saved.entries or {}).items():
        value[key] = item
    if saved.state is not None:
        _set_state(value, saved.state)
    return value


register(Codec(_describe, _rebuild, turn=1))
