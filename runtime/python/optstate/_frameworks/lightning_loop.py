"""Where Lightning's loop is when it saves.

Stock code resumes from counters alone. They do not tell which hooks have run, or whether a
validation or a scheduler's step was still to come. So each hook's start is noted, as Lightning
reports it to the profiler.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from .._entries.global_generators import saved_generators
from .._entries.protocol import StateDict
from .._values.classes import is_a
from .lightning_data import Data
from .lightning_hooks import has_hook, split_by_labels
from .takeover import do_nothing, replaced

_HOOKS = {
    *("on_train_epoch_start", "on_train_batch_start", "on_train_batch_end"),
    *("on_validation_end", "on_train_epoch_end"),
}


class Position:
    """`stage` is a hook, or "start", "validation", "between_batches" or "between_epochs"."""

    def __init__(self, trainer: Any, data: Data) -> None:
        self._trainer = trainer
        self._data = data
        self.stage = ""
        self.called: list[str] = []
        """Who has been called in this stage's hook."""
        self.epoch_draws: StateDict = {}
        self._draws: StateDict = {}
        self._step = 0
        self._draws_at_stop: StateDict | None = None
        self._batch: list[object] = []

    def enter(self, stage: str) -> None:
        self.stage, self.called, self._step = stage, [], self._trainer.global_step
        # A resume goes back to the start of these.
        if stage in ("start", "validation", "between_epochs", "on_train_batch_start"):
            self._draws = saved_generators()
        if stage == "on_train_epoch_start":
            self.epoch_draws, self._draws_at_stop = saved_generators(), None

    @contextmanager
    def following(self) -> Iterator[None]:
        trainer, fit = self._trainer, self._trainer.fit_loop
        epoch, self._draws_at_stop = fit.epoch_loop, None
        self.stage = ""
        steps: list[tuple[Any, str, Callable[..., Any]]] = [
            (trainer.profiler, "start", self._on_action),
            (trainer.strategy, "on_train_batch_start", self._on_batch),
            (fit, "on_run_start", self._start),
            (fit, "on_advance_end", self._end_epoch),
            (epoch, "on_run_start", self._start_batches),
            (epoch, "advance", self._take_batch),
            (epoch, "on_advance_end", partial(self._up_to, "between_batches")),
            (epoch.automatic_optimization, "run", self._optimize),
            (epoch.manual_optimization, "run", self._optimize),
            (epoch.val_loop, "run", self._validate),
        ]
        with ExitStack() as stack:
            for owner, name, step in steps:
                stack.enter_context(replaced(owner, **{name: partial(step, getattr(owner, name))}))
            yield

    def _on_action(self, stock: Callable[[str], None], action: str) -> None:
        label, _, hook = action.rpartition(".")
        if hook in _HOOKS and not label.startswith("[Strategy]"):
            is_ours = hook != "on_validation_end" or self.stage in ("validation", hook)
            if is_ours and hook != self.stage:
                self.enter(hook)
            self.called += [label] if is_ours else []
        stock(action)

    def _up_to(self, stage: str, stock: Callable[..., None], *arguments: object) -> None:
        try:
            stock(*arguments)
        except SystemExit as exit:
            if type(exit).__name__ == "SIGTERMException":  # It comes when all else is done.
                self.enter(stage)
            raise
        self.enter(stage)

    def _start(self, stock: Callable[[], None]) -> None:
        self.enter("start")
        stock()

    def _start_batches(self, stock: Callable[..., None], fetcher: object) -> None:
        with self._data.following():
            self._up_to("between_batches", stock, fetcher)

    def _take_batch(self, stock: Callable[..., None], fetcher: object) -> None:
        with ExitStack() as self._in_batch:
            self._in_batch.callback(self._batch.clear)
            stock(fetcher)
        del self._in_batch

    def _on_batch(self, stock: Callable[..., None], *batch_and_index: object) -> None:
        self._batch[:] = None, *batch_and_index
        stock(*batch_and_index)

    def _optimize(self, stock: Callable[..., Any], *arguments: object) -> Any:
        self._batch[:1] = [outputs := stock(*arguments)]
        return outputs

    def _validate(self, stock: Callable[[], Any]) -> Any:
        trainer, epoch = self._trainer, self._trainer.fit_loop.epoch_loop
        with replaced(trainer, should_stop=False):
            if not epoch._should_check_val_fx(trainer.fit_loop._data_fetcher):
                self._draws_at_stop = saved_generators()  # A longer run would not validate here.
        self.enter("validation")
        return stock()

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        trainer = self._trainer
        is_stopping = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if is_stopping and not trainer.fit_loop.epoch_loop._num_ready_batches_reached():
            self._draws_at_stop = self._draws_at_stop or saved_generators()
        self._up_to("between_epochs", stock)

    def finish_batch_hooks(self) -> None:
        """Before a save. A resume could not call them, since it lacks the batch and its outputs."""
        trainer, hook = self._trainer, "on_train_batch_end"
        if self.stage != hook or not self._batch:
            return
        for owner in split_by_labels(trainer, self.called)[1]:
            if has_hook(owner, hook) and not is_a(owner, "ModelCheckpoint"):
                call = getattr(owner, hook)
                self._in_batch.enter_context(replaced(owner, **{hook: do_nothing}))
                module = trainer.lightning_module
                call(*(() if owner is module else (trainer, module)), *self._batch)

    def now(self) -> tuple[StateDict, StateDict]:
        """What all ranks have in common, and what is this one's."""
        trainer, stage, called = self._trainer, self.stage, list(self.called)
        epoch = trainer.fit_loop.epoch_loop
        is_in_batch = stage == "on_train_batch_start"
        batches = epoch.batch_progress.current
        has_stepped = is_in_batch and trainer.global_step != self._step
        shared = {
            "is_torn": is_in_batch and batches.started == batches.ready,
            "has_ended": stage == "between_epochs",
            "should_stop": trainer.should_stop,
        }
        goes_back = stage in ("start", "validation", "between_epochs") or is_in_batch
        draws = self._draws if goes_back else saved_generators()
        if has_stepped:
            stage, called = "on_train_batch_end", []
        elif self._draws_at_stop and stage in ("on_train_epoch_end", "between_epochs"):
            stage = "between_batches"
        untrained = int(stage == "on_train_batch_start")
        is_over = stage in ("on_train_epoch_end", "between_epochs")
        if stage in ("start", "on_train_epoch_start"):
            is_over = trainer.current_epoch > 0  # The first epoch's loaders start earlier.
        elif not untrained:
            is_over |= epoch._num_ready_batches_reached()
        shared |= {"stage": stage, "called": called, "is_over": bool(is_over)}
        own = {
            "generators": self._draws_at_stop or draws,
            "epoch_generators": self.epoch_draws,
            "data": self._data.state(untrained, bool(is_over)),
        }
        return shared, own
