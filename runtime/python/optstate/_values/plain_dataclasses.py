"""Dataclasses that are nothing but their attributes. None of their code runs."""

from dataclasses import fields, is_dataclass
from typing import Any

from .classes import (
    declared_class,
    imported_class,
    is_dataclass_object,
    listed,
    merged,
    set_attributes,
)
from .registry import INSTANCE, Codec, Described, pickled, register


def _class_of(saved: Described) -> Any:
    """A listed one is built as pickle would build it."""
    found = declared_class(*saved.maker) or imported_class(*saved.maker)
    if saved.form != INSTANCE or not is_dataclass(found) or listed(*saved.maker):
        return None
    # The dataclasses module itself gives a __setstate__() to a frozen class with slots.
    hooks = (getattr(found, hook, fields) for hook in ("__setstate__", "__getattr__", "__del__"))
    is_plain = all(hook.__module__ == "dataclasses" for hook in hooks)
    return found if is_plain and found.__new__ is object.__new__ else None


def _describe(value: object) -> Any:
    if is_dataclass_object(value) and _class_of(described := pickled(value)):
        return Described(*described.maker, INSTANCE, state=described.state)
    return NotImplemented


def _rebuild(saved: Described) -> object:
    if not (cls := _class_of(saved)):
        return NotImplemented
    names = [each.name for each in fields(cls)]
    # pickle has three forms for the attributes.
    is_list = isinstance(saved.state, list)
    value = object.__new__(cls)
    set_attributes(
        value, dict(zip(names, saved.state, strict=True)) if is_list else merged(saved.state)
    )
    if absent := [name for name in names if not hasattr(value, name)]:
        raise ValueError(f"is a {cls.__qualname__} that was saved without {', '.join(absent)}")
    return value


register(Codec(_describe, _rebuild))
