"""The Ranks through which an attached framework's processes meet."""

from typing import Protocol
from weakref import WeakKeyDictionary

import torch.distributed as dist

from .. import _core
from .._api.ranks import Ranks
from .._torch import default_group_timeout

# Not on the trainer, which may be pickled to spawn processes.
_by_group: "WeakKeyDictionary[dist.ProcessGroup, Ranks]" = WeakKeyDictionary()


class _Process(Protocol):
    process_index: int
    local_process_index: int


def joined_ranks(size: int) -> _core.Ranks | None:
    """None for one process. The first call is collective, so it must come where all ranks pass."""
    group = dist.group.WORLD if size > 1 else None
    if group is None:
        return None
    if group not in _by_group:
        _by_group[group] = Ranks(timeout=default_group_timeout())
    return _by_group[group]._core


def leader_of(process: _Process, on_each_node: bool) -> int:
    """The rank that writes the model for this one."""
    return process.process_index - process.local_process_index if on_each_node else 0
