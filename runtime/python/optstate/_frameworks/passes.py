"""Following a loader's passes over its data, so that a resume can go on in the middle of one.

A pass depends on the generators as they were when it began. So a resumed one starts from those,
comes to the saved position on them, and only then draws from the run's own again.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from .._entries.global_generators import generators_kept
from .._entries.lazy_loaders import is_torchdata_loader
from .._entries.protocol import StateDict
from .._entries.stateful import is_stateful
from .._results import warn
from . import loaders
from .draws import Draws, NoticingDraws
from .loaders import has_workers, keeps_workers
from .one_pass import Pass, Replay
from .takeover import replaced

_END = object()
_FEW_BATCHES = 256
"""Workers load so many again in any case, since they may draw from generators that nobody sees."""


class Followed:
    """`depth` is how many batches the framework may have fetched and not yet trained on."""

    def __init__(self, loader: Any, depth: int, looks_ahead: bool) -> None:
        self.loader = loader
        self.depth = depth
        self.looks_ahead = looks_ahead
        self.noticing: NoticingDraws | None = None
        self.begun_early: StateDict | None = None
        """The generators at the start of the next pass, if that has begun already."""
        self.saved: StateDict | None = None
        """Until a pass has come to that position."""
        self.open: list[Pass] = []
        self._last: Pass | None = None
        self._do_workers_draw = False

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return self.iterate(self.saved["delivered"] if self.saved else 0)

    @property
    def current(self) -> Pass | None:
        """A look at one batch in the middle of an epoch does not count."""
        return self.open[-1] if self.open else self._last

    def state(self, ahead: int = 0, is_over: bool = False) -> StateDict:
        """`ahead` of the fetched batches are still to be trained on."""
        if self.saved:
            return self.saved
        loader, now = self.loader, self.current
        state = {
            "shape": loaders.shape_of(loader),
            "own": Draws(loader).own_states(),
            "keeps_workers": keeps_workers(loader),
            "has_begun_early": loaders.has_begun_early(loader),
            "do_workers_draw": self._do_workers_draw,
        }
        if now and not is_over:
            state["pass"] = {**vars(now), "marks": dict(now.marks)}
            state["delivered"] = max(now.taken - ahead, 0)
        if now and is_stateful(loader):
            mark = now.marks.get(now.taken - ahead, {}) if ahead else {}
            state["state"] = mark["state"] if "state" in mark else loaders.state_of(loader)
        return state

    def load(self, state: StateDict, where: str) -> None:
        loader, shape = self.loader, loaders.shape_of(self.loader)
        if state["shape"] != shape:
            sizes = "{} batches of {}, and now has {} of {}".format(*state["shape"], *shape)
            warn(f"{where}: a loader had {sizes}; the new one wins, and its order starts afresh")
            return
        self.saved = state if "pass" in state else None
        self.open, self._do_workers_draw = [], state["do_workers_draw"]
        with generators_kept(), self._noticing():
            if not (state["has_begun_early"] and loaders.has_begun_early(loader)):
                self.begun_early = None
                loaders.rewind(loader, begins_early=state["has_begun_early"])
            if "state" in state and not self.saved:
                loaders.give_state(loader, state["state"], is_over=True)
                self._last = Pass({}, had_workers=False)
            elif not self._uses_state(state) and not state["has_begun_early"]:
                are_due = state["pass"]["had_workers"] if self.saved else state["keeps_workers"]
                loaders.set_persistent_workers(loader, are_due)
        Draws(loader).set_own(state["own"])

    def _uses_state(self, state: StateDict) -> bool:
        return "state" in state and loaders.needs_its_state(self.loader, state["do_workers_draw"])

    def _noticing(self, loader: Any = None) -> AbstractContextManager[None]:
        loader = self.loader if loader is None else loader
        if not has_workers(loader):
            return nullcontext()
        self.noticing = self.noticing or NoticingDraws(loader.collate_fn)
        self.noticing.collate = loader.collate_fn
        return replaced(loader, collate_fn=self.noticing)

    def iterate(self, skip: int = 0, skipping: Any = None) -> Iterator[Any]:
        """From batch `skip` on. `skipping` is a copy that starts there, for when none is saved."""
        draws, replay = Draws(self.loader), None
        if self.saved:
            replay = Replay(self.saved["pass"], self.loader)
            now, batches = self._resumed(self.saved, replay, draws, skip)
        else:
            had_workers = keeps_workers(self.loader) and not loaders.has_begun_early(self.loader)
            now, self.begun_early = Pass(self.begun_early or draws.now(), had_workers, skip), None
            with self._noticing(skipping):
                batches = iter(self.loader if skipping is None else skipping)
        self._last = now
        self.open.append(now)
        return _Fetching(self, now, batches, draws, skip, replay)

    def _resumed(
        self, saved: StateDict, replay: Replay, draws: Draws, skip: int
    ) -> tuple[Pass, Iterator[Any]]:
        loader, old = self.loader, replay.old
        now = Pass(old.begun, old.had_workers, first_batch=old.first_batch)
        if self._uses_state(saved):
            now.taken, now.marks = saved["delivered"], {0: old.marks.get(0, old.begun)}
            if is_torchdata_loader(loader) and not has_workers(loader):
                replay.stream.update(now.marks[0])  # Its sampler first drew at the first batch.
            with draws.as_at(replay.stream), self._noticing():
                loaders.give_state(loader, saved["state"], is_over=False)
                return now, loaders.iterate_on(loader)
        is_same = not has_workers(loader) or (skip > _FEW_BATCHES and not self._do_workers_draw)
        if is_same and loaders.can_skip_by_index(loader):
            replay.jump = min(skip, saved["delivered"])
        with draws.as_at(replay.stream), self._noticing():
            return now, loaders.iterate_from(loader, replay.jump) if replay.jump else iter(loader)

    def mark(self, now: Pass, moment: StateDict) -> None:
        if self.looks_ahead and is_stateful(self.loader):
            moment["state"] = loaders.state_of(self.loader)
        now.mark(moment, self.depth)

    def check_workers(self) -> None:
        if self._do_workers_draw or not (self.noticing and self.noticing.has_drawn):
            return
        self._do_workers_draw = True
        if self.loader.persistent_workers or loaders.needs_its_state(self.loader, True):
            cure = "persistent_workers=False" if self.loader.persistent_workers else "num_workers=0"
            warn(
                "a loader's workers draw random numbers that no checkpoint can hold, so a resume "
                f"will not be exact; set {cure}, or seed each sample from its epoch and its index"
            )


@dataclass
class _Fetching(Iterator[Any]):
    """Its pass is open for as long as it lives, also on a rank that never asks for a batch."""

    followed: Followed
    now: Pass
    batches: Iterator[Any]
    draws: Draws
    skip: int
    replay: Replay | None

    def __post_init__(self) -> None:
        self._end_replay(is_at_end=False)

    def __next__(self) -> Any:
        while self.now.taken < self.skip:
            self._fetch()
        return self._fetch()

    def _fetch(self) -> Any:
        now, replay, number = self.now, self.replay, self.now.taken
        with self.draws.as_at(replay.stream_at(number)) if replay else nullcontext():
            if number == 0 or number + self.followed.depth >= self.skip:
                self.followed.mark(now, self.draws.now())
            batch = next(self.batches, _END)
        if batch is not _END:
            now.taken = max(number + 1, replay.jump if replay else 0)
            now.check(number, batch)
            self.followed.check_workers()
        self._end_replay(batch is _END)
        if batch is _END:
            self.__del__()
            raise StopIteration
        return batch

    def _end_replay(self, is_at_end: bool) -> None:
        if self.replay and (is_at_end or self.now.taken >= self.replay.old.taken):
            self.replay = self.followed.saved = None

    def __del__(self) -> None:
        self.followed.open = [each for each in self.followed.open if each is not self.now]
