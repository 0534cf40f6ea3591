"""Python's own values, where the engine's kinds are too narrow for them."""

from typing import Any

from .registry import CALL, Codec, Described, register

_INTEGER = ("optstate", "integer")
_DICT = ("optstate", "dict")
_BYTEARRAY = ("builtins", "bytearray")


def _describe(value: object) -> Any:
    if type(value) is int:
        digits = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
        return Described(*_INTEGER, CALL, (digits,))
    if type(value) is dict:
        return Described(*_DICT, CALL, entries=value)
    if type(value) is str:
        raise TypeError("is a string that is not valid Unicode")
    if type(value) is bytearray:
        return Described(*_BYTEARRAY, CALL, (bytes(value),))
    return NotImplemented


def _rebuild(saved: Described) -> object:
    if saved.maker == _INTEGER:
        return int.from_bytes(saved.arguments[0], "little", signed=True)
    if saved.maker == _BYTEARRAY and saved.form == CALL:
        return bytearray(memoryview(saved.arguments[0]))
    return saved.entries if saved.maker == _DICT else NotImplemented


register(Codec(_describe, _rebuild))
