"""Saving and loading one optimizer, or a whole run."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, Unpack

import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .. import _core
from .._entries.global_generators import generator_states, set_generator_states
from .._entries.module import ModuleAdapter
from .._entries.module_base import Base
from .._entries.optimizer import OptimizerAdapter
from .._entries.optimizer_names import KeptNames, NamedParameters
from .._entries.stateful import check_new_entry, stateful_adapter
from .._results import LoadReport
from .._values.dtensor import dtensors_among
from .handle import SaveHandle
from .options import LoadOptions, SaveOptions, core_load_options, core_save_options
from .paths import Location, directed
from .ranks import Ranks, default_ranks, with_declared
from .schema import Kind, check_kind


def _has_dtensors(holder: object) -> bool:
    if isinstance(holder, Module):
        return bool(dtensors_among(itertools.chain(holder.parameters(), holder.buffers())))
    return isinstance(holder, Optimizer) and any(
        dtensors_among(group["params"]) for group in getattr(holder, "param_groups", ())
    )


@contextmanager
def generators_kept_unless_loaded() -> Iterator[list[tuple[str, Any]]]:
    """An entry's own code may draw from them, also while a load is being undone.

    The caller puts the adapters in the list. A signal may be raised after they have loaded.
    """
    states = generator_states()
    adapters: list[tuple[str, Any]] = []
    try:
        yield adapters
    finally:
        if not any(adapter.is_loaded for _, adapter in adapters):
            set_generator_states(states)


def with_findings(report: LoadReport, adapters: list[tuple[str, Any]]) -> LoadReport:
    """Adds what the adapters noted, and raises their warnings."""
    notes = []
    for name, adapter in adapters:
        prefix = f"{name}: " if name else ""
        notes += [prefix + note for note in (*adapter.warnings, *adapter.notes)]
        for warning in adapter.warnings:
            warnings.warn(f"optstate: {prefix}{warning}", stacklevel=4)
    summary = "".join([str(report), *(f"\n  note: {note}" for note in notes[:8])])
    return dataclasses.replace(report, notes=report.notes + notes, _summary=summary)


class Checkpoint:
    """A whole training run in one atomic checkpoint. It reads its entries anew on each save."""

    def __init__(self) -> None:
        self._entries: dict[str, Callable[[], Any]] = {}
        self._objects: dict[str, object] = {}

    def add(
        self,
        name: str,
        entry: object,
        named_parameters: NamedParameters | None = None,
        *,
        kind: Kind = None,
        trainable_only: bool = False,
    ) -> Self:
        """Adds an optimizer, a module, a generator, a dict, a dataclass, or what has state_dict().

        `named_parameters` and `kind` are for an optimizer, as in save(). `trainable_only` leaves a
        module's frozen parameters out, so a load needs them to be there already.
        """
        if not name or name in self._entries:
            raise ValueError(f"cannot add {name!r}: each entry needs a name of its own")
        if trainable_only and not isinstance(entry, Module):
            raise TypeError(f"{name} is no module, so it takes no trainable_only")
        self._add(name, entry, named_parameters, kind)
        if trainable_only and isinstance(entry, Module):
            base = Base(name, entry)
            self._entries[name] = lambda: ModuleAdapter(entry, base)
        return self

    def save(self, path: Location, **options: Unpack[SaveOptions]) -> None:
        """Saves all entries durably and atomically, or raises Error."""
        adapters, ranks = self._prepare(options.get("ranks"))
        core = core_save_options(options, ranks)
        _core.save(directed(core, path, options), adapters, core)

    def save_async(self, path: Location, **options: Unpack[SaveOptions]) -> SaveHandle:
        """As save(), but returns once the state has been copied."""
        adapters, ranks = self._prepare(options.get("ranks"))
        core = core_save_options(options, ranks)
        return SaveHandle(_core.save_async(directed(core, path, options), adapters, core))

    def load(self, path: Location, **options: Unpack[LoadOptions]) -> LoadReport:
        """Loads all entries, or none."""
        return self._load(path, None, options)

    def load_entry(self, path: Location, name: str, **options: Unpack[LoadOptions]) -> LoadReport:
        """Loads one entry, and reads no tensor of the others."""
        if name not in self._entries:
            raise ValueError(f"the checkpoint has no entry {name!r}")
        return self._load(path, [name], options)

    def _load(self, path: Location, names: list[str] | None, options: LoadOptions) -> LoadReport:
        with generators_kept_unless_loaded() as adapters:
            adapters[:], ranks = self._prepare_load(options.get("ranks"), names)
            core = core_load_options(options, ranks)
            report = _core.load(directed(core, path, options), adapters, names is None, core)
        return with_findings(report, adapters)

    def _add(
        self, name: str, entry: Any, named_parameters: NamedParameters | None, kind: Kind
    ) -> Self:
        if name and isinstance(entry, Optimizer) and not hasattr(entry, "param_groups"):
            self._entries[name] = lambda: stateful_adapter(name, entry)
        elif not name or isinstance(entry, Optimizer):
            check_kind(kind)
            names = KeptNames(entry, named_parameters)
            self._entries[name] = lambda: OptimizerAdapter(entry, names.pairs, kind)
        elif named_parameters is not None or kind is not None:
            raise TypeError(f"{name} is no optimizer, so it takes no named_parameters or kind")
        elif isinstance(entry, Module):
            self._entries[name] = lambda: ModuleAdapter(entry)
        else:
            check_new_entry(name, entry)
            self._entries[name] = lambda: stateful_adapter(name, entry)
        self._objects[name] = entry
        return self

    def _warn_of_shared_generators(self, adapters: list[tuple[str, Any]]) -> None:
        generators = [name for name, adapter in adapters if getattr(adapter, "is_generator", False)]
        has_replicas = any(
            isinstance(entry, DistributedDataParallel) for entry in self._objects.values()
        )
        if generators and has_replicas and dist.get_world_size() > 1:
            warnings.warn(
                f"optstate: each rank has its own {generators[0]}, and one file holds only one of "
                "them; pass ranks=optstate.Ranks()",
                stacklevel=4,
            )

    def _prepare(
        self,
        ranks: Ranks | None,
        names: Iterable[str] | None = None,
        default: Callable[[], Ranks] = default_ranks,
    ) -> tuple[list[tuple[str, Any]], _core.Ranks | None]:
        try:
            adapters = [(name, self._entries[name]()) for name in names or self._entries]
            dtensors = {key: t for _, adapter in adapters for key, t in adapter.dtensors.items()}
            # Only now, since FSDP2 shards a module again in its state_dict() hook.
            is_sharded = dtensors or any(adapter.needs_ranks for _, adapter in adapters)
            if ranks is None and (
                is_sharded or (names and any(map(_has_dtensors, self._objects.values())))
            ):
                ranks = default()
            declared = None if ranks is None else with_declared(ranks, dtensors)
        except Exception as error:
            if _core.is_from_signal(error):
                raise
            if (
                ranks is None
                and default is default_ranks
                and any(map(_has_dtensors, self._objects.values()))
            ):
                ranks = default_ranks()
            if ranks is not None and ranks.size > 1:
                ranks._core.fail_together(str(error))
            raise
        for _, adapter in adapters:
            adapter.is_collective = ranks is not None and ranks.size > 1
        if ranks is None:
            self._warn_of_shared_generators(adapters)
        return adapters, declared

    def _prepare_load(
        self,
        ranks: Ranks | None,
        names: Iterable[str] | None = None,
        default: Callable[[], Ranks] = default_ranks,
    ) -> tuple[list[tuple[str, Any]], _core.Ranks | None]:
        adapters, declared = self._prepare(ranks, names, default)
        # Generators go last, since loading anything else may draw from them.
        adapters.sort(key=lambda named: getattr(named[1], "is_generator", False))
        scheduled = {id(adapter.schedules) for _, adapter in adapters if adapter.role == "stateful"}
        for _, adapter in adapters:
            adapter.is_loading = True
            if adapter.role == "optimizer":
                adapter.has_scheduler = id(adapter.optimizer) in scheduled
        # An optimizer's own load_state_dict() may read the weights, so they must be there by then.
        if any(adapter.role == "optimizer" and adapter.loads_itself for _, adapter in adapters):
            adapters.sort(key=lambda named: named[1].role != "module")
            for _, adapter in adapters:
                if adapter.role == "module":
                    adapter.loads_itself = True
        return adapters, declared


def save(
    path: Location,
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    *,
    kind: Kind = None,
    **options: Unpack[SaveOptions],
) -> None:
    """Saves durably and atomically, or raises Error.

    `named_parameters` may be left out if the optimizer was built from them. `kind` describes a
    class from outside torch.optim. It is the result of load_schema(), a shipped kind such as
    "lion", or the qualified name that a class with no schema had when it saved.
    """
    Checkpoint()._add("", optimizer, named_parameters, kind).save(path, **options)


def save_async(
    path: Location,
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    *,
    kind: Kind = None,
    **options: Unpack[SaveOptions],
) -> SaveHandle:
    """As save(), but returns once the state has been copied."""
    return Checkpoint()._add("", optimizer, named_parameters, kind).save_async(path, **options)


def load(
    path: Location,
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    *,
    kind: Kind = None,
    **options: Unpack[LoadOptions],
) -> LoadReport:
    """Applies the whole checkpoint, of any format, or raises Error and changes nothing.

    The exceptions are an Error with the code "partly_loaded", and whatever a post-hook raises.
    """
    return Checkpoint()._add("", optimizer, named_parameters, kind).load(path, **options)
