"""What an optimizer's state is checked against."""

import difflib

import torch
from torch.optim import Optimizer

from .. import _core
from .._results import warn
from .._values.classes import qualified_name


class Schema:
    """An optimizer's layout and rules. Get one from load_schema(), and pass it as `kind`."""

    def __init__(self, core: _core.Schema) -> None:
        self._core = core

    @property
    def kind(self) -> str:
        """The name that files record."""
        return self._core.kind

    @property
    def version(self) -> int:
        return self._core.version

    def __repr__(self) -> str:
        return f"<optstate.Schema {self.kind}, version {self.version}>"


OneKind = str | Schema | None
Kind = OneKind | tuple[OneKind, ...]
"""A tuple has a wrapper's, and then those of the optimizers inside it."""


def split_kind(kind: Kind) -> tuple[OneKind, tuple[OneKind, ...]]:
    first, *rest = (kind or (None,)) if isinstance(kind, tuple) else (kind,)
    return first, tuple(rest)


def wraps(kind: Kind) -> bool:
    first = split_kind(kind)[0]
    return bool(first) and _core.is_wrapper(
        first._core if isinstance(first, Schema) else str(first)
    )


def core_kind(kind: Kind, optimizer: Optimizer) -> str | _core.Schema:
    if kind := split_kind(kind)[0]:
        return kind._core if isinstance(kind, Schema) else kind
    cls = type(optimizer)
    is_shipped = cls is getattr(torch.optim, cls.__name__, None)
    name = cls.__name__.lower()
    return name if is_shipped and name in _core.schema_kinds() else qualified_name(optimizer)


def check_kind(kind: Kind) -> None:
    """A name that has no schema here turns the checks off, which a slip must not do in silence."""
    if isinstance(kind, tuple):
        for each in kind:
            check_kind(each)
        if not all(map(wraps, kind[:-1])):
            raise ValueError(f"kind is {kind!r}, where all but the last must be wrappers")
        return
    kinds = _core.schema_kinds()
    if kind is None or isinstance(kind, Schema) or kind in kinds:
        return
    if not isinstance(kind, str):
        raise TypeError(f"kind is {kind!r}, expected a name or the result of load_schema()")
    if not kind or kind.lower() in kinds:
        raise ValueError(f"kind is {kind!r}; the shipped kinds are {', '.join(kinds)}")
    close = difflib.get_close_matches(kind.lower(), kinds, n=1, cutoff=0.8)
    if kind.endswith(".fbs") or close:
        cure = f"did you mean {close[0]!r}?" if close else f"pass optstate.load_schema({kind!r})"
        warn(f"the kind {kind!r} has no schema here, so no rules are checked; {cure}")
