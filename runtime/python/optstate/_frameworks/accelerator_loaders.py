"""Following the loaders that Accelerate has prepared, and the copies that skip their first batches.

Nothing tells a loader about such a copy. But each one reports to the GradientState as it begins.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

from .._entries.protocol import StateDict
from .._entries.stateful import is_stateful
from .._results import warn
from .passes import Followed

_all: "WeakKeyDictionary[Any, Prepared]" = WeakKeyDictionary()


def is_prepared(loader: object) -> bool:
    return {"base_dataloader", "gradient_state"} <= getattr(loader, "__dict__", {}).keys()


def follow(loader: Any) -> "Prepared":
    if loader not in _all:
        _all[loader] = Prepared(loader)
    vars(loader.gradient_state)["_add_dataloader"] = _begin
    return _all[loader]


class Prepared:
    def __init__(self, loader: Any) -> None:
        dispatches = not vars(loader).get("split_batches", True)
        # How many batches it fetches for one that it gives. A dispatcher fetches for all ranks.
        self._fetches = loader.state.num_processes if dispatches else 1
        self.followed = Followed(loader.base_dataloader, self._fetches, looks_ahead=True)
        self._loader: Any = ref(loader)
        self._running: Any = ref(loader)
        """It, or its copy."""
        self._has_run_out = False
        self._was_saved_at_end = False
        self._saved_batches = 0

    def _ahead(self) -> int:
        now = self.followed.current
        return (now.taken - 1) % self._fetches + 1 if now else 0

    def warn_if_it_repeats(self) -> None:
        """For when the loop trains on a batch."""
        if not self._saved_batches or not self.followed.open:
            return
        count, self._saved_batches = self._saved_batches, 0
        if 0 < self.followed.open[-1].taken - self._ahead() <= count:
            self.followed.saved = None
            warn(
                f"a loader was saved after {count // self._fetches} batches of its epoch, and this "
                "run trains on them again; pass it to skip_first_batches(), or set "
                "use_stateful_dataloader"
            )

    def state(self) -> StateDict:
        running = self._running()
        is_running = running is not None and any(
            each is running for each in running.gradient_state.dataloader_references
        )
        # It has given its last batch, and has not been asked for another.
        is_at_end = is_running and running.end_of_dataloader
        is_in_pass = is_running and not is_at_end and bool(self.followed.open or self._has_run_out)
        ahead = self._ahead() if is_in_pass else 0
        return {
            "position": self.followed.state(ahead, is_over=not is_in_pass),
            "epoch": (running if is_in_pass or is_at_end else self._loader()).iteration + is_at_end,
            "is_at_end": is_at_end or self._was_saved_at_end,
        }

    def load(self, state: StateDict, where: str) -> None:
        self.followed.load(state["position"], where)
        self._saved_batches = (self.followed.saved or {}).get("delivered", 0)
        self._loader().iteration = state["epoch"]
        self._running = self._loader
        self._loader().end_of_dataloader = self._has_run_out = False
        self._was_saved_at_end = state["is_at_end"]

    def iterate(self, running: Any, skip: int) -> Iterator[Any]:
        base, followed = running.base_dataloader, self.followed
        del base.__iter__
        was_at_end, self._was_saved_at_end = self._was_saved_at_end, False
        if was_at_end and skip and len(base) <= 0:  # What is left of the saved pass.
            return iter(())
        if followed.saved and is_stateful(followed.loader):
            skip = followed.saved["delivered"]
        self._running, self._has_run_out = ref(running), False
        is_copy = running is not self._loader()
        return self._until_end(followed.iterate(skip, base if is_copy else None), is_copy)

    def _until_end(self, batches: Iterator[Any], is_copy: bool) -> Iterator[Any]:
        yield from batches
        self._has_run_out, self._saved_batches = True, 0
        if is_copy:  # It counts its epochs alone, so the loader would repeat this one's order.
            self._loader().iteration = self._running().iteration + 1


def _origin_of(loader: Any) -> tuple[Any, int]:
    """The loader that it is a copy of, and how many batches its sampler skips."""
    if loader in _all:
        return loader, 0
    for sampler in (loader.batch_sampler, loader.sampler):
        if hasattr(sampler, "skip_batches"):
            inner = sampler.batch_sampler
            holders = (x for x in _all if inner is x.batch_sampler or inner is x.sampler)
            return next(holders, None), sampler.skip_batches
    alike = [each for each in _all if each.dataset is loader.dataset]
    return alike[-1] if alike and vars(loader).get("skip_batches") else None, 0


def _begin(loader: Any) -> None:
    type(loader.gradient_state)._add_dataloader(loader.gradient_state, loader)
    origin, skip = _origin_of(loader)
    if origin is not None:  # It calls this next, by that name.
        loader.base_dataloader.__iter__ = partial(_all[origin].iterate, loader, skip)
