"""Each rank's record, on its way into Lightning's one file and out of it."""

import pickle
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .. import _core
from .._entries.protocol import StateDict
from .._results import Error, warn
from .holdings import Record
from .ranks import joined_ranks

RECORD_KEY = "optstate_run"
_MOST_GRADIENT_BYTES = 4 << 30
"""Of all ranks together, which the first one must hold."""


def _tensors_in(gradients: StateDict) -> list[tuple[StateDict, str]]:
    entries = gradients.values()
    return [(each, k) for each in entries for k, v in each.items() if isinstance(v, Tensor)]


def _gathered_gradients(own: StateDict, are_shards: bool) -> list[Any]:
    """Through the backend, since the store is no place for them."""
    size, places = dist.get_world_size(), _tensors_in(own)
    facts: list[Any] = [None] * size
    dist.all_gather_object(facts, (_core.fingerprint(own), sum(x[k].nbytes for x, k in places)))
    if len(set(facts)) == 1:
        return [own] * size
    if not are_shards and sum(nbytes for _, nbytes in facts) > _MOST_GRADIENT_BYTES:
        warn(
            "the ranks' unused gradients are too large for one file, so it holds their mean and a "
            "resume may differ in the last bits; to be exact, save after an optimizer's step"
        )
        for entry, name in places:
            total = entry[name].clone()
            dist.all_reduce(total)
            entry[name] = (total / size).cpu()
        return [own] * size
    for entry, name in places:
        entry[name] = entry[name].cpu()
    gathered: list[Any] = [None] * size
    dist.gather_object(own, gathered if dist.get_rank() == 0 else None)
    return gathered


def gathered(record: Record, size: int, are_shards: bool) -> StateDict:
    """On rank 0. A handler of a signal or an exception may save on one rank alone."""
    if size == 1:
        return {"shared": record.shared, "ranks": [record.own]}
    gradients = record.own.pop("gradients", {})
    meeting = _core.Meeting(joined_ranks(size), "records", 0, False)
    notes = meeting.gather(pickle.dumps((record.own, bool(gradients))))
    pairs = [({}, False) if note is None else pickle.loads(note) for note in notes]
    all_have_some = all(has_some for _, has_some in pairs)
    if any(has_some for _, has_some in pairs):
        meeting.announce(all_have_some)
    elif gradients:
        try:
            meeting.await_leader()
        except Error:
            all_have_some = False
    by_rank = _gathered_gradients(gradients, are_shards) if all_have_some and gradients else []
    for (own, _), each in zip(pairs, by_rank, strict=False):
        own["gradients"] = each
    return {"shared": record.shared, "ranks": [own for own, _ in pairs]}


def own_part(whole: StateDict, rank: int, size: int, where: str) -> Record:
    ranks = whole["ranks"]
    return Record(whole["shared"], ranks[rank] if len(ranks) == size else {}, where)
