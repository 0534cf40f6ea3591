"""The processes of a distributed run."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from .. import _core
from .._values.dtensor import local_of, offsets_of


class Ranks:
    """Makes a save or a load collective: all ranks succeed, or raise the same Error.

    Creating one is collective too. It talks through the group's store, never its backend, so a
    background save does not get in the way of training's collectives. `timeout` is how long a rank
    waits for the others at any one point.
    """

    def __init__(
        self, group: "dist.ProcessGroup | None" = None, timeout: timedelta = timedelta(minutes=10)
    ) -> None:
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)
        c10d = dist.distributed_c10d
        store = c10d._get_process_group_store(group or c10d._get_default_group())
        self._core = _core.Ranks(store, self.rank, self.size, timeout)

    def declare(
        self, local: Tensor, shape: Sequence[int], offsets: Sequence[int], name: str = ""
    ) -> Self:
        """Declares that a parameter or buffer is a shard of a larger tensor of this `shape`.

        The shard starts at `offsets`. Give the larger tensor's `name` if it differs from the local
        one's. A DTensor needs no declaration.
        """
        self._core.declare(local, list(shape), list(offsets), name)
        return self


_by_default_group: "WeakKeyDictionary[Any, Ranks]" = WeakKeyDictionary()


def default_ranks() -> Ranks:
    if dist.group.WORLD not in _by_default_group:
        _by_default_group[dist.group.WORLD] = Ranks()
    return _by_default_group[dist.group.WORLD]


def with_declared(ranks: Ranks, dtensors: Mapping[int, tuple[str, Any]]) -> _core.Ranks:
    declared = ranks._core.copy()
    for name, tensor in dtensors.values():
        declared.declare(local_of(tensor), list(tensor.shape), offsets_of(name, tensor), "")
    return declared
