"""What the engine gets for one save or load. runtime/pipeline/run.hpp is its other side."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from .. import _core
from .._entries.global_generators import load_generators, remember_generators, saved_generators
from .._entries.gradients import local_gradient
from .._entries.protocol import MakeEntry, StateDict
from .._torch import dtensor_like, store_of
from .ranks import default_ranks


class Member(NamedTuple):
    name: str
    make: MakeEntry | tuple[MakeEntry, ...]
    """A tuple has the parts of one whole."""
    loads: bool = True
    options: dict[str, object] | None = None


def _place() -> tuple[int, int]:
    is_in_job = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_in_job else (0, 1)


def _logger() -> Callable[[str], None] | None:
    """None if nobody listens, so that a background save need not take the GIL."""
    logger = logging.getLogger("optstate")
    return logger.info if logger.isEnabledFor(logging.INFO) else None


class Run(NamedTuple):
    members: Sequence[Member]
    is_checkpoint: bool = False
    is_whole: bool = False
    has_global_generators: bool = False
    store: object = None
    id: bytearray | None = None
    kept_plan: _core.KeptPlan | None = None

    place: Callable[[], tuple[int, int]] = _place
    logger: Callable[[], Callable[[str], None] | None] = _logger
    get_generators: Callable[[], StateDict] = saved_generators
    set_generators: Callable[[StateDict], None] = load_generators
    remember_generators: Callable[[], Callable[[], None]] = remember_generators
    default_ranks: Callable[[], _core.Ranks] = default_ranks
    local_of: Callable[[Any, Any], Tensor | None] = local_gradient
    shard_like: Callable[[Any, Tensor], Tensor] = dtensor_like

    def with_job_store(self) -> "Run":
        """Through it, the engine sees that several processes write to one path."""
        return self._replace(store=store_of(None)) if self.place()[1] > 1 else self
