"""Which kind of entry takes an object."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .optimizer_names import NamedParameters
from .protocol import MakeEntry
from .schema import Kind


@dataclass(frozen=True)
class Added:
    """The arguments of Checkpoint.add()."""

    name: str
    target: Any
    named_parameters: NamedParameters | None = None
    kind: Kind = None
    trainable_only: bool = False


Accept = Callable[[Added], MakeEntry | None]
_kinds: list[tuple[int, Accept]] = []


def kind(turn: int) -> Callable[[Accept], Accept]:
    """Registers a function that returns None for an object of another kind, or raises to refuse it.

    Kinds are asked in rising order of their turns, so a narrow one needs a low turn.
    """

    def register(accept: Accept) -> Accept:
        bisect.insort(_kinds, (turn, accept), key=lambda each: each[0])
        return accept

    return register


def entry_for(added: Added) -> MakeEntry:
    for _, accept in _kinds:
        if make := accept(added):
            return make
    raise TypeError(
        f"a checkpoint cannot load into {added.name}, of type {type(added.target).__name__}; it "
        "takes what has state_dict() and load_state_dict(), a random generator, a dict, a "
        "dataclass, a Namespace, or a list of modules, of optimizers or of schedulers"
    )
