"""Loaders that apply a loaded state only when they are next iterated, alone or inside an entry.

Neither package has a public way to read that state, or to read any state without starting.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from .._values.classes import is_a
from .holdings import held_by


def is_torchdata_loader(value: object) -> bool:
    return is_a(value, "StatefulDataLoader", "torchdata")


def _is_hugging_face_dataset(value: object) -> bool:
    return is_a(value, "IterableDataset", "datasets")


def loaders_in(entry: object) -> list[Any]:
    held = {id(x): x for x in held_by(entry) if type(x).__dictoffset__}
    return [x for x in held.values() if is_torchdata_loader(x) or _is_hugging_face_dataset(x)]


def remember(loader: Any) -> Callable[[], None]:
    """Returns what puts it back as it is now, with the generators that it draws from."""
    attributes = dict(vars(loader))
    drawn = [(g, g.get_state()) for g in held_by(loader) if isinstance(g, torch.Generator)]
    epoch = loader.epoch if _is_hugging_face_dataset(loader) else None

    def put_back() -> None:
        vars(loader).clear()
        vars(loader).update(attributes)
        for generator, state in drawn:
            generator.set_state(state)
        if epoch is not None:
            loader.set_epoch(epoch)

    return put_back


@contextmanager
def only_read(loaders: Sequence[Any]) -> Iterator[None]:
    """Within it, state_dict() gives a state that has yet to be applied, and starts no epoch."""
    with ExitStack() as stack:
        for loader in filter(is_torchdata_loader, loaders):
            if loader._iterator is None:
                stack.callback(remember(loader))
            if loader._iterator is None and loader.next_iter_state is not None:
                loader._iterator = SimpleNamespace(state_dict=loader.next_iter_state.copy)
        yield


def pending_state_of(loader: Any) -> Any:
    return loader.next_iter_state if is_torchdata_loader(loader) else loader._starting_state_dict


def settle(loader: Any) -> None:
    """For one that has just been given a state: makes up for what its package then gets wrong."""
    state = pending_state_of(loader)
    if _is_hugging_face_dataset(loader):
        # It would report its old state, and would ignore the new one in any other epoch.
        loader._state_dict = copy.deepcopy(state)
        loader.set_epoch(state.get("epoch", loader.epoch))
    elif is_a(loader.sampler, "StatefulDistributedSampler", "torchdata") and not loader.num_workers:
        # Between epochs it still counts the last one's samples, and would skip as many of the next.
        batches = state["_sampler_iter_state"] or {}
        taken = batches.get("samples_yielded", state["_sampler_iter_yielded"])
        sampler = batches.get("sampler_state") or state["_index_sampler_state"] or {}
        sampler["yielded"] = 0 if state["_iterator_finished"] else taken
