"""Bringing Lightning's loop to the point of a save, and finishing that epoch."""

from collections.abc import Callable
from typing import Any

from .._entries.global_generators import generators_kept, load_generators
from .._results import warn
from .._values.classes import is_a
from .holdings import Record
from .lightning_data import Data
from .lightning_holdings import Held
from .lightning_hooks import has_hook, label_of, only_for, owners_of, split_by_labels
from .lightning_loop import Position
from .takeover import do_nothing, replaced

_COUNTS = ("ready", "started", "processed", "completed")
_START, _END = "on_train_epoch_start", "on_train_epoch_end"


def _settle(progress: Any, begun: tuple[str, ...] = (), back: int = 0) -> None:
    """Of the one after the last that is complete, only the counts in `begun` are left."""
    for tracker in (progress.total, progress.current):
        complete = tracker.completed - back
        vars(tracker).update({name: complete + (name in begun) for name in _COUNTS})


class Resume:
    def __init__(self, trainer: Any, record: Record, held: Held, data: Data, at: Position) -> None:
        self._trainer, self._fit, self._epoch = (
            trainer,
            trainer.fit_loop,
            trainer.fit_loop.epoch_loop,
        )
        self._record, self._held, self._data, self._position = record, held, data, at
        self._point = record.shared["loop"]
        self._own = record.own.get("loop", {})
        self._stage = self._point["stage"]
        self._called, self._uncalled = split_by_labels(trainer, self._point["called"])

    def run(self, stock_run: Callable[[], None], on_restored: Callable[[], None]) -> None:
        fit = self._fit
        if self._point["has_ended"] and fit.skip:
            stock_run()
            return
        if self._point["is_torn"]:
            warn(f"{self._record.where} was saved in the middle of a batch, so it may not be exact")
        self._set_counters()
        state = None if "loader" in self._held.options.skipped else self._own.get("data")
        self._data.rebuild(state)
        fit.reset()
        if self._stage != "start":
            fit.on_run_start()
        if self._stage not in ("start", "between_epochs"):
            self._start_epoch_again()
        self._held.restore(self._record)
        if state:
            self._data.load(state, self._record.where)
        load_generators(self._own.get("generators", {}))
        self._position.epoch_draws = self._own.get("epoch_generators", {})
        on_restored()
        self._finish_epoch()
        if fit.done:
            fit.on_run_end()
            return
        with replaced(fit, on_run_start=do_nothing):
            stock_run()

    def _set_counters(self) -> None:
        """To the start of the saved epoch, with nothing left of stock code's own way to resume."""
        epoch, stage = self._epoch, self._stage
        loops = (epoch.val_loop, epoch.automatic_optimization, epoch.manual_optimization)
        for loop in (self._fit, epoch, *loops):
            loop.on_iteration_done()
        _settle(
            self._fit.epoch_progress, back=self._point["has_ended"] and stage != "between_epochs"
        )
        batches = epoch.batch_progress
        is_complete = batches.current.completed == batches.current.ready
        _settle(batches, back=-1 if stage == "on_train_batch_end" and not is_complete else 0)
        batches.is_last_batch &= stage != "on_train_batch_start"

    def _start_epoch_again(self) -> None:
        """Its hooks may set what no checkpoint holds, such as a dataset's epoch or a curriculum."""
        trainer = self._trainer
        owners = {_START: self._called, _END: []}.get(self._stage, owners_of(trainer))
        with generators_kept(), only_for(trainer, _START, owners):
            load_generators(self._own.get("epoch_generators", {}))
            self._fit.on_advance_start()
        if any(has_hook(each, _START) and not is_a(each, "ProgressBar") for each in owners):
            self._held.load_again()  # They must not count twice in what it does hold.
            self._fit._combined_loader_states_to_load = []
            self._set_counters()
        _settle(self._fit.epoch_progress, () if self._stage == _START else ("ready", "started"))

    def _start_loaders(self) -> None:
        """Stock code does so for later epochs, and has done so for the first."""
        if self._trainer.current_epoch == 0:
            with self._data.following():
                iter(self._fit._data_fetcher)

    def _finish_epoch(self) -> None:
        trainer, fit, epoch, stage = self._trainer, self._fit, self._epoch, self._stage
        fetcher, is_over = fit._data_fetcher, self._point["is_over"]
        if stage in ("start", "between_epochs", _START):
            self._start_loaders()
        if stage == "start":
            fit.on_run_start()
        if stage in ("start", "between_epochs"):
            self._position.enter("between_epochs")
            return
        if stage == _START:
            with only_for(trainer, _START, self._uncalled):
                fit.on_advance_start()
            self._position.epoch_draws = self._own.get("epoch_generators", {})
            fit.advance()
            fit.on_advance_end()
            return
        if not is_over:
            self._start_loaders()
            epoch.on_run_start(fetcher)
            fetcher.fetched = self._own.get("data", {}).get("fetched") or fetcher.fetched
        self._finish_batch()
        has_batches = stage != _END and not epoch.done
        if has_batches:
            with replaced(epoch, reset=do_nothing, on_run_start=do_nothing):
                fit.advance()
            fit.on_advance_end()
            return
        with only_for(trainer, _END, self._uncalled if stage == _END else owners_of(trainer)):
            fit.on_advance_end()

    def _finish_batch(self) -> None:
        trainer, epoch, stage = self._trainer, self._epoch, self._stage
        if stage == "on_train_batch_end":
            self._position.enter(stage)
            self._position.called += self._point["called"]
            savers = [each for each in self._uncalled if is_a(each, "ModelCheckpoint")]
            with only_for(trainer, stage, savers):
                for saver in savers:
                    self._position.called.append(label_of(saver, trainer))
                    index = epoch.batch_idx
                    saver.on_train_batch_end(trainer, trainer.lightning_module, None, None, index)
        elif stage == "on_validation_end":
            self._position.enter("validation")
            trainer.validating = True
            with only_for(trainer, stage, self._uncalled):
                epoch.val_loop._on_evaluation_end()
            trainer.training = epoch._skip_next_val = True
        if stage in ("on_train_batch_end", "validation", "on_validation_end"):
            epoch.on_advance_end(self._fit._data_fetcher)
