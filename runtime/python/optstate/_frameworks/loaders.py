"""Ways to bring a loader to a position, with its state_dict() and without."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sized
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from .._entries.lazy_loaders import is_torchdata_loader, only_read, settle
from .._entries.stateful import is_stateful
from .draws import generators_in
from .takeover import replaced


def length_of(loader: object) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(loader) if isinstance(loader, Sized) else None
    return None


def shape_of(loader: object) -> list[int | None]:
    return [length_of(loader), getattr(getattr(loader, "batch_sampler", None), "batch_size", None)]


def has_workers(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and loader.num_workers > 0


def keeps_workers(loader: Any) -> bool:
    """Whether persistent ones are running. Only starting them draws a seed."""
    return has_workers(loader) and loader.persistent_workers and loader._iterator is not None


def set_persistent_workers(loader: Any, are_running: bool) -> None:
    if has_workers(loader) and are_running != keeps_workers(loader):
        loader._iterator = loader._get_iterator() if are_running else None


def has_begun_early(loader: Any) -> bool:
    """torchdata starts a pass when it is asked for its state, and keeps that for later."""
    return is_torchdata_loader(loader) and bool(loader._initial_iter_for_state_dict)


def rewind(loader: Any, begins_early: bool) -> None:
    if is_torchdata_loader(loader):
        loader.load_state_dict({})
        loader.next_iter_state = None
    if is_torchdata_loader(loader) and begins_early:
        loader.state_dict()


def is_map_style(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def can_skip_by_index(loader: Any) -> bool:
    is_stock = type(loader).__iter__ is DataLoader.__iter__
    return is_stock and is_map_style(loader) and not generators_in(loader.dataset)


class _Skipping:
    """A sampler's first batch, and then those from `start` on."""

    def __init__(self, sampler: Iterable[Any], start: int) -> None:
        self.sampler, self.start = sampler, start

    def __len__(self) -> int:
        return len(self.sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return self._skipping(iter(self.sampler), self.start)

    @staticmethod
    def _skipping(indices: Iterator[Any], start: int) -> Iterator[Any]:
        yield from list(itertools.islice(indices, start))[:1]
        yield from indices


def iterate_from(loader: Any, start: int) -> Iterator[Any]:
    """Its first batch, and then those from `start` on. Those between are never loaded."""
    holder = loader._iterator if keeps_workers(loader) else None
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = _Skipping(getattr(loader, name), start)
    with (
        replaced(loader, **{name: sampler}),
        replaced(holder, _index_sampler=sampler) if holder is not None else nullcontext(),
    ):
        batches: Iterator[Any] = iter(loader)
    sampler.start = 0  # Persistent workers go on using it.
    return batches


def _drawn(sampler: Iterable[Any]) -> Iterator[Any]:
    """Its order is drawn now, and not at its first batch."""
    indices = iter(sampler)
    return itertools.chain(list(itertools.islice(indices, 1)), indices)


def iterate_on(loader: Any) -> Iterator[Any]:
    """For one that has just been given its state. It makes all the draws of a pass's start."""
    changes: dict[str, object] = {}
    if is_torchdata_loader(loader) and not has_workers(loader):
        changes["generator"] = torch.Generator()  # For the seed of workers that it lacks.
        sampler = loader.batch_sampler
        if is_map_style(loader) and sampler is not None and not is_stateful(sampler):
            is_own = type(sampler).__module__.startswith("torchdata.")
            changes |= {} if is_own else {"batch_sampler": _drawn(sampler)}
    with replaced(loader, **changes):
        batches: Iterator[Any] = iter(loader)
    return batches


def state_of(loader: Any) -> Any:
    with only_read([loader]):
        state = loader.state_dict()
    return state if is_torchdata_loader(loader) else copy.deepcopy(state)


def give_state(loader: Any, state: Any, is_over: bool) -> None:
    """If that pass `is_over`, the next iterator starts a new one."""
    loader.load_state_dict(copy.deepcopy(state))
    if not is_torchdata_loader(loader) or loader.next_iter_state is None:
        return
    loader.next_iter_state["_iterator_finished"] = is_over
    settle(loader)
    if is_over:
        loader._iterator = loader._get_iterator()


def needs_its_state(loader: Any, do_workers_draw: bool) -> bool:
    """torchdata does not save its workers' generators, so starting again may be the exact way."""
    can_replay = is_torchdata_loader(loader) and is_map_style(loader)
    return is_stateful(loader) and not (
        do_workers_draw and can_replay and not is_stateful(loader.dataset)
    )
