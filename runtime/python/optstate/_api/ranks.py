"""The processes of a distributed run."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from .. import _core
from .._torch import gloo_backend, store_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Per: TypeAlias = "DeviceMesh | dist.ProcessGroup | tuple[int, int] | None"
OnOtherRanks = Literal["refuse", "keep_live", "first"] | Callable[[list[Any]], object] | None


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
        self._store, self._timeout = store_of(group), timeout
        self._core = _core.Ranks(self._store, self.rank, self.size, timeout)

    def declare(
        self, local: Tensor, shape: Sequence[int], offsets: Sequence[int], name: str = ""
    ) -> Self:
        """Declares that a tensor of any entry is a shard of a larger tensor of this `shape`.

        The shard starts at `offsets`. Give the larger tensor's `name` if it differs from the local
        one's. A DTensor needs no declaration.
        """
        self._core.declare(local, list(shape), list(offsets), name)
        return self

    def _gloo(self, word: str) -> object:
        """A group that only its caller knows. torchrun keeps old keys, so `word` must be new."""
        return gloo_backend(
            self._store, f"optstate/gloo/{word}", self.rank, self.size, self._timeout
        )


def _place_in(per: Any) -> tuple[int, int]:
    if isinstance(per, tuple):
        return per
    if isinstance(per, dist.ProcessGroup):
        return per.rank(), per.size()
    if not hasattr(per, "get_coordinate"):
        raise TypeError(f"per is {per!r}, expected a DeviceMesh, a process group or (rank, size)")
    if per.get_coordinate() is None:
        raise ValueError(f"per is a mesh that leaves rank {dist.get_rank()} out")
    return per.mesh.flatten().tolist().index(dist.get_rank()), per.size()


def rank_options(per: Per, on_other_ranks: OnOtherRanks) -> dict[str, object]:
    given = {"per": None if per is None else _place_in(per), "on_other_ranks": on_other_ranks}
    return {name: value for name, value in given.items() if value is not None}


_by_default_group: "WeakKeyDictionary[object, Ranks]" = WeakKeyDictionary()


def default_ranks() -> _core.Ranks:
    if dist.group.WORLD not in _by_default_group:
        _by_default_group[dist.group.WORLD] = Ranks()
    return _by_default_group[dist.group.WORLD]._core
