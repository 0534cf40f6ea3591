"""Loads that the engine makes in a framework's place: for the load options, and for shards."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from torch.nn import Module

from .. import _core
from .._api.paths import place_of
from .._api.run import Member, Run
from .._entries.protocol import MakeEntry
from .._entries.registry import Added, entry_for
from .optimizers import NamedOptimizer
from .options import Options


def shard_files(prefix: str, rank_count: int) -> set[str]:
    """As DCP names them."""
    return {f"{prefix}__{rank}_0.distcp" for rank in range(rank_count)}


def shard_again(model: Module) -> None:
    """After an evaluation, FSDP2's modules may hold whole parameters, which no optimizer knows."""
    for part in model.modules():
        if hasattr(part, "reshard") and hasattr(part, "unshard"):
            part.reshard()  # type: ignore[operator]


def run_of(parts: Mapping[str, Module | NamedOptimizer]) -> Run:
    """Each is by its key in the file."""
    members = []
    for key, part in parts.items():
        make: MakeEntry
        if isinstance(part, NamedOptimizer):
            name, make = key or "optimizer", partial(part.entry, is_local=False)
        else:
            name, make = key or "model", entry_for(Added("model", part))
        members.append(Member(name, make, options={"key": key} if "." in key else None))
    return Run(members, is_checkpoint=True)


def load_parts(
    path: Path,
    parts: Mapping[str, Module | NamedOptimizer],
    options: Options,
    **defaults: object,
) -> None:
    """Collective, if they are sharded."""
    place = place_of(path, None, for_writing=False)
    is_bare = "" in parts and isinstance(parts[""], NamedOptimizer)
    selection = _core.Selection.lone_optimizer if is_bare else _core.Selection.some_entries
    _core.load(*place, run_of(parts), options.for_load(**defaults), selection)
