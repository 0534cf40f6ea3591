"""Saving and loading one optimizer, or a whole run."""

from collections.abc import Callable, Iterable
from os import PathLike
from typing import Any, Self, Unpack

from torch.optim import Optimizer

from . import _core
from ._adapters import adapter_for
from ._handle import SaveHandle
from ._optimizer import NamedParameters, OptimizerAdapter, list_names
from ._options import LoadOptions, SaveOptions, core_load_options, core_save_options
from ._ranks import Ranks, ranks_for
from ._types import LoadReport

Path = str | PathLike[str]


class Checkpoint:
    """A whole training run in one atomic checkpoint. It reads its entries anew on each save."""

    def __init__(self) -> None:
        self._entries: dict[str, Callable[[], Any]] = {}

    def add(
        self,
        name: str,
        entry: object,
        named_parameters: NamedParameters | None = None,
        *,
        kind: str | None = None,
    ) -> Self:
        """Adds an optimizer, a module, anything with state_dict(), a generator or a dict.

        `named_parameters` and `kind` are for an optimizer, as in save().
        """
        if not name or name in self._entries:
            raise ValueError(f"cannot add {name!r}: each entry needs a name of its own")
        return self._add(name, entry, named_parameters, kind)

    def save(self, path: Path, **options: Unpack[SaveOptions]) -> None:
        adapters, ranks = self._prepare(options.get("ranks"))
        _core.save(path, adapters, core_save_options(options, ranks))

    def save_async(self, path: Path, **options: Unpack[SaveOptions]) -> SaveHandle:
        adapters, ranks = self._prepare(options.get("ranks"))
        return SaveHandle(_core.save_async(path, adapters, core_save_options(options, ranks)))

    def load(self, path: Path, **options: Unpack[LoadOptions]) -> LoadReport:
        """Loads all entries, or none."""
        adapters, ranks = self._prepare(options.get("ranks"))
        return _core.load(path, adapters, True, core_load_options(options, ranks))

    def load_entry(self, path: Path, name: str, **options: Unpack[LoadOptions]) -> LoadReport:
        """Loads one entry, and reads no tensor of the others."""
        if name not in self._entries:
            raise ValueError(f"the checkpoint has no entry {name!r}")
        adapters, ranks = self._prepare(options.get("ranks"), [name])
        return _core.load(path, adapters, False, core_load_options(options, ranks))

    def _add(
        self, name: str, entry: Any, named_parameters: NamedParameters | None, kind: str | None
    ) -> Self:
        if not name or isinstance(entry, Optimizer):
            named = list_names(named_parameters)
            self._entries[name] = lambda: OptimizerAdapter(entry, named, kind)
        elif named_parameters is not None or kind is not None:
            raise TypeError(f"{name} is no optimizer, so it takes no named_parameters or kind")
        else:
            adapter_for(name, entry)
            self._entries[name] = lambda: adapter_for(name, entry)
        return self

    def _prepare(
        self, ranks: Ranks | None, names: Iterable[str] | None = None
    ) -> tuple[list[tuple[str, Any]], _core.Ranks | None]:
        adapters = [(name, self._entries[name]()) for name in names or self._entries]
        dtensors = {key: t for _, adapter in adapters for key, t in adapter.dtensors.items()}
        return adapters, ranks_for(ranks, dtensors)


def save(
    path: Path,
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    *,
    kind: str | None = None,
    **options: Unpack[SaveOptions],
) -> None:
    """Saves durably and atomically, or raises Error.

    `named_parameters` may be left out if the optimizer was built from them. `kind` names the
    shipped schema of a class from outside torch.optim, such as "lion", or the qualified name that
    an unknown class had when it saved.
    """
    Checkpoint()._add("", optimizer, named_parameters, kind).save(path, **options)


def save_async(
    path: Path,
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    *,
    kind: str | None = None,
    **options: Unpack[SaveOptions],
) -> SaveHandle:
    """As save(), but returns once the state has been copied."""
    return Checkpoint()._add("", optimizer, named_parameters, kind).save_async(path, **options)


def load(
    path: Path,
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    *,
    kind: str | None = None,
    **options: Unpack[LoadOptions],
) -> LoadReport:
    """Applies the whole checkpoint, of any format, or raises Error and changes nothing."""
    return Checkpoint()._add("", optimizer, named_parameters, kind).load(path, **options)
