"""A run's checkpoints, by step."""

import os
import pathlib
import sys
from collections.abc import Iterable
from typing import Any, Self, Unpack

from .. import _core
from .._results import Resumed, SaveReport, SaveTotals
from .checkpoint import Checkpoint
from .handle import Closable, close_at_exit, close_dropped, exiting
from .options import LoadOptions, SaveOptions, for_core
from .paths import Path, StorageOptions, expanded, located
from .ranks import Ranks


def _refuse_storage_options(options: LoadOptions | SaveOptions) -> None:
    if options.get("storage_options"):
        raise TypeError("storage_options belongs in CheckpointDirectory(), beside the URL")


class CheckpointDirectory(Closable):
    """Keeps the newest `keep_last` checkpoints, and each whose step is a multiple of `keep_every`.

    It also keeps the `keep_best` that were saved with the lowest `score`. It removes only what its
    own run saved, and what no earlier writer kept for good.

    Unless `read_only`, it is the directory's only writer until it is closed or dropped. With
    `ranks`, which DTensors need here, checkpoints are sharded and its calls are collective.

    With `local`, saves go to that folder on each rank's node, and to `replicas` other nodes, which
    is one by default. Multiples of `durable_every` are copied to `path` in the background.

    `every_steps`, `every_seconds` and `on_signals` say when a save is due().
    """

    def __init__(
        self,
        path: Path,
        *,
        keep_last: int = 3,
        keep_every: int = 0,
        keep_best: int = 0,
        read_only: bool = False,
        compress: bool = False,
        ranks: Ranks | None = None,
        storage_options: StorageOptions = None,
        local: Path | None = None,
        replicas: int | None = None,
        durable_every: int = 1,
        every_steps: int = 0,
        every_seconds: float = 0,
        on_signals: Iterable[int] = (),
    ) -> None:
        if local == "":
            raise ValueError("local is empty; give a folder, or None")
        signals = list(on_signals) if isinstance(on_signals, Iterable) else [None]
        if not all(isinstance(number, int) for number in signals):
            raise TypeError(f"on_signals is {on_signals!r}, expected a list as [signal.SIGTERM]")
        counts = {"keep_last": keep_last, "keep_every": keep_every, "keep_best": keep_best}
        counts |= {"replicas": replicas or 0, "durable_every": durable_every}
        for option, count in (counts | {"every_steps": every_steps}).items():
            if not hasattr(count, "__index__"):
                raise TypeError(f"{option} is {count!r}, expected an integer")
        name, storage = located(path, storage_options)
        super().__init__()
        close_dropped()  # One of them may hold the lock.
        self._is_local = storage is None
        self._was_preempted = False
        self._last_totals = SaveTotals(0, 0, 0, 0)
        self._core: _core.Rotation | None = _core.Rotation(
            name,
            storage,
            None if ranks is None else ranks._core,
            lambda word: ranks and ranks._gloo(word),
            keep_last,
            keep_every,
            keep_best,
            read_only,
            None if local is None else expanded(local),
            replicas,
            durable_every,
            every_steps,
            every_seconds,
            signals,
            compress,
        )
        close_at_exit(self)

    def resume(self, checkpoint: Checkpoint, **options: Unpack[LoadOptions]) -> Resumed:
        """Loads the newest checkpoint that is healthy and whole. Any other failure is raised.

        With `step`, it loads that step or raises. The next save then sets all later checkpoints
        aside: they are never removed or overwritten, and only their own `step` loads them.
        """
        _refuse_storage_options(options)
        return Resumed(*self._open().resume(checkpoint._run(), for_core(options, "loading")))

    def save(self, step: int, checkpoint: Checkpoint, **options: Unpack[SaveOptions]) -> SaveReport:
        """Saves the step, and then removes the checkpoints that are no longer to be kept."""
        return self._save(step, checkpoint, options, in_background=False)

    def save_async(self, step: int, checkpoint: Checkpoint, **options: Unpack[SaveOptions]) -> None:
        """Returns once the state has been copied. The next call first waits for this one."""
        self._save(step, checkpoint, options, in_background=True)

    def remove(self, step: int) -> None:
        """Deletes the checkpoint that `resume` would load for this step, whatever keeps it."""
        self._open().remove(step)

    def wait(self) -> None:
        """Returns once the background save, and each copy that is due, is durable, or raises."""
        self._open().wait()

    def due(self, step: int) -> bool:
        """Whether to save now. All ranks ask at the same steps, and get the same answers."""
        return self._open().due(step)

    @property
    def preempted(self) -> bool:
        """Whether due() has said yes because of a signal."""
        return self._was_preempted if self._core is None else self._core.preempted()

    def totals(self) -> SaveTotals:
        """Of this object's saves. A background save counts once a later call has waited for it."""
        return self._last_totals if self._core is None else SaveTotals(*self._core.totals())

    def steps(self) -> list[int]:
        """The steps that have a durable checkpoint that is not set aside, in rising order."""
        return self._open().steps()

    def scores(self) -> dict[int, float]:
        """The score of each of those steps that has one."""
        return self._open().scores()

    def path_of(self, step: int) -> pathlib.Path | Any:
        """Where the step's checkpoint is, or would be saved. In a store, it is a URL as a str."""
        # With `Any`, a type checker accepts the use of either.
        name = os.fsdecode(self._open().path_of(step))
        return pathlib.Path(name) if self._is_local else name

    def close(self) -> None:
        """Makes the newest step durable, waits as wait() does, and gives up the directory."""
        try:
            if self._core is not None:
                self._core.close()
        finally:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        is_failing = bool(error.code) if isinstance(error, SystemExit) else error is not None
        if is_failing and self._core is not None:
            self._core.abandon()
        self.close()

    def _save(
        self, step: int, checkpoint: Checkpoint, options: SaveOptions, in_background: bool
    ) -> SaveReport:
        _refuse_storage_options(options)
        if not isinstance(checkpoint, Checkpoint):
            raise TypeError(f"pass the step and then a Checkpoint, not {type(checkpoint).__name__}")
        close_at_exit(self)  # This may be a forked child.
        keywords = for_core(options, "saving")
        report = self._open().save(step, checkpoint._run(), keywords, in_background)
        if exiting.is_set():
            self.wait()
        return report

    def _open(self) -> _core.Rotation:
        if self._core is None:
            raise ValueError("the directory is closed; open it again")
        return self._core

    def _close(self) -> None:
        self._was_preempted, self._last_totals = self.preempted, self.totals()
        if self._core is not None and hasattr(sys, "last_value"):  # An exception ended the program.
            self._core.abandon()
        self._core = None
