"""What the engine gets for one save or load. runtime/pipeline/run.hpp is its other side."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import _core
from .._entries.global_generators import remember_generators
from .._entries.protocol import MakeEntry
from .ranks import default_ranks


class Member(NamedTuple):
    name: str
    make: MakeEntry
    loads: bool = True


class Run(NamedTuple):
    members: Sequence[Member]
    remember_generators: Callable[[], Callable[[], None]] = remember_generators
    default_ranks: Callable[[], _core.Ranks] = default_ranks
