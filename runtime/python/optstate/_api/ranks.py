"""The processes of a distributed run."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Self
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from .. import _core
from .._torch import store_of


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
        self._core = _core.Ranks(store_of(group), self.rank, self.size, timeout)

    def declare(
        self, local: Tensor, shape: Sequence[int], offsets: Sequence[int], name: str = ""
    ) -> Self:
        """Declares that a parameter or buffer is a shard of a larger tensor of this `shape`.

        The shard starts at `offsets`. Give the larger tensor's `name` if it differs from the local
        one's. A DTensor needs no declaration.
        """
        self._core.declare(local, list(shape), list(offsets), name)
        return self


_by_default_group: "WeakKeyDictionary[object, Ranks]" = WeakKeyDictionary()


def default_ranks() -> _core.Ranks:
    if dist.group.WORLD not in _by_default_group:
        _by_default_group[dist.group.WORLD] = Ranks()
    return _by_default_group[dist.group.WORLD]._core
