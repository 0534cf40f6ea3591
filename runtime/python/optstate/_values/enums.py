"""Enums, whose members are looked up by value."""

from enum import Enum, Flag
from typing import Any

from .classes import declared_class, imported_class, name_of
from .registry import CALL, REFERENCE, Codec, Described, register


def _is_enum(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Enum)


def _known(module: str, name: str) -> Any:
    found = imported_class(module, name, Enum) or declared_class(module, name)
    return found if _is_enum(found) and found.__members__ else None


def _member(enum: Any, value: object) -> object:
    """Calling the class would run its _missing_() on what the file holds."""
    for member in enum.__members__.values():
        if member.value == value:
            return member
    if issubclass(enum, Flag) and type(value) is int:
        return vars(Flag)["_missing_"].__func__(enum, value)
    raise ValueError(f"is {value!r}, which no member of {enum.__qualname__} has as its value")


def _describe(value: object) -> Any:
    if _is_enum(value) and _known(*name_of(value)):
        return Described(*name_of(value), REFERENCE)
    if not isinstance(value, Enum) or not (enum := _known(*name_of(type(value)))):
        return NotImplemented
    _member(enum, value.value)
    return Described(*name_of(type(value)), CALL, (value.value,))


def _rebuild(saved: Described) -> object:
    arguments = saved.arguments
    if saved.maker == ("builtins", "getattr") and arguments and _is_enum(arguments[0]):
        return arguments[0].__members__[arguments[1]]  # As some Pythons pickle a member.
    if not (enum := _known(*saved.maker)):
        return NotImplemented
    return enum if saved.form == REFERENCE else _member(enum, arguments[0])


register(Codec(_describe, _rebuild))
