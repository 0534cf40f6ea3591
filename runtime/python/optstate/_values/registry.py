"""The codecs, and the form in which a value passes between them and the engine."""

import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from .._torch import is_dtensor
from .classes import name_of

REFERENCE, CALL, INSTANCE = range(3)


@dataclass
class Described:
    """As the C++ Object."""

    module: str
    name: str
    form: int
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] | None = None

    @property
    def maker(self) -> tuple[str, str]:
        return self.module, self.name


class Codec(NamedTuple):
    """Each function returns NotImplemented for what is not its own, or raises to refuse it."""

    describe: Callable[[Any], Described | Tensor]
    rebuild: Callable[[Described], object]
    turn: int = 0
    """Codecs are asked in rising order."""


_codecs: list[Codec] = []


def register(codec: Codec) -> None:
    bisect.insort(_codecs, codec, key=lambda each: each.turn)


def describe(value: object, must_be_whole: bool) -> Described | Tensor:
    if isinstance(value, Described):
        return value
    if must_be_whole and is_dtensor(value):
        raise TypeError("is a DTensor; save it in a Checkpoint, or write its full_tensor()")
    answers = (codec.describe(value) for codec in _codecs)
    return next(answer for answer in answers if answer is not NotImplemented)


def rebuild(
    module: str,
    name: str,
    form: int,
    arguments: tuple[Any, ...],
    state: object,
    items: list[Any],
    entries: Iterable[tuple[Any, Any]],
) -> object:
    saved = Described(module, name, form, arguments, state, items, dict(entries))
    answers = (codec.rebuild(saved) for codec in _codecs)
    return next(answer for answer in answers if answer is not NotImplemented)


def pickled(value: Any) -> Described:
    """Whether or not a load could make it."""
    if callable(value) and hasattr(value, "__qualname__"):
        return Described(*name_of(value), REFERENCE)
    maker, arguments, state, items, entries = (*value.__reduce_ex__(2), None, None, None)[:5]
    form = CALL
    if maker.__name__ == "__newobj__":
        form, maker, arguments = INSTANCE, arguments[0], arguments[1:]
    pairs = None if entries is None else dict(entries)
    return Described(*name_of(maker), form, arguments, state, [*(items or ())], pairs)
