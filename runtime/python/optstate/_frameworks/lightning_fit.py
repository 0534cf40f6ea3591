"""One fit of a Lightning Trainer: its record at a save, and its start after a load."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._entries.global_generators import set_generator_states
from .._entries.protocol import StateDict
from .._results import warn
from .holdings import Record, is_small, never_fatal
from .lightning_data import Data
from .lightning_holdings import Held
from .lightning_loop import Position
from .lightning_resume import Resume
from .options import Options
from .takeover import Takeover, replaced

_OLD_KEY = "optstate_generators"
"""All that optstate 0.2.0 added: each rank's global generators."""


class _Saves(Takeover):
    methods = ("save_checkpoint",)

    def __init__(self, trainer: Any, position: Position) -> None:
        super().__init__(trainer)
        self._position = position

    def save_checkpoint(
        self, filepath: object, weights_only: bool | None = None, *more: object, **keywords: object
    ) -> None:
        if not weights_only:
            self._position.finish_batch_hooks()
        self.stock("save_checkpoint", filepath, weights_only, *more, **keywords)


class _Restores(Takeover):
    """The finders of a learning rate or a batch size save, train and restore inside a fit."""

    methods = ("restore", "restore_training_state")

    def __init__(self, trainer: Any, fit: "Fit") -> None:
        super().__init__(trainer._checkpoint_connector)
        self._fit = fit
        self.is_inside_fit = False

    def restore(self, *arguments: object, **keywords: object) -> None:
        with replaced(self, is_inside_fit=True):
            self.stock("restore", *arguments, **keywords)

    def restore_training_state(self) -> None:
        connector, held = self.target, self._fit.held
        if not self.is_inside_fit and held.path and not connector._loaded_checkpoint:
            # A finder has dropped it, and stock code would start at step 0.
            connector._restore_modules_and_callbacks(held.path, held.weights_only)
        self.stock("restore_training_state")
        if not self.is_inside_fit:
            self._fit.start_resuming()


class Fit(Takeover):
    methods = ("run",)

    def __init__(self, trainer: Any, options: Options) -> None:
        super().__init__(trainer.fit_loop)
        self._trainer = trainer
        self.held = Held(trainer, options)
        self._data = Data(trainer)
        self._position = Position(trainer, self._data)
        self._found: Record | None = None
        self._loaded: Record | None = None
        """That record, from when the fit is set up until it has gone on from there."""
        self._old_generators: list[Any] = []
        self.is_running = False
        self._restores = _Restores(trainer, self)
        self.takeovers = [self, self._data, _Saves(trainer, self._position), self._restores]

    def _own_parts(self) -> list[str]:
        """Stock code gives every rank the first one's."""
        datamodule = self._trainer.datamodule
        return ["callbacks", *([type(datamodule).__qualname__] if datamodule else [])]

    def record(self, checkpoint: StateDict, path: str) -> Record | None:
        trainer, position = self._trainer, self._position
        if "optimizer_states" not in checkpoint:
            return None
        if self._loaded:  # It has not gone on yet.
            return self._loaded._replace(own=dict(self._loaded.own))
        record = None
        with never_fatal():
            if position.stage and not self._found:
                shared, own = position.now()
                is_orderly = not trainer.interrupted and not shared["is_torn"]
                record = self.held.record(path, shared, is_orderly)
                record.shared["loop"], record.own["loop"] = shared, own
                names = self._own_parts() if trainer.global_rank else ()
                parts = {name: checkpoint[name] for name in names if name in checkpoint}
                record.own["parts"] = {name: x for name, x in parts.items() if is_small(x)}
        return record

    def expect(
        self, path: object, weights_only: bool | None, checkpoint: StateDict, record: Record | None
    ) -> None:
        if record:
            checkpoint.update(record.own.get("parts", {}))
        if not self._restores.is_inside_fit:
            is_fitting = self._trainer.state.fn == "fit" and "loops" in checkpoint
            self.held.path, self.held.weights_only = path, weights_only
            self._found, self._loaded = record if is_fitting else None, None
            self._old_generators = checkpoint.get(_OLD_KEY, []) if is_fitting else []

    def start_resuming(self) -> None:
        self._loaded, self._found = self._found, None
        if self._loaded:  # The saved run has had its sanity check, whose hooks would count.
            self.target.epoch_loop.val_loop._restarting = True

    def run(self) -> None:
        trainer, stock = self._trainer, partial(self.stock, "run")
        if self.is_running or self._found:  # It is a finder's trial.
            stock()
            return
        self.held.holdings().warn_of_unshared_parameters()
        with replaced(self, is_running=True), self._position.following():
            if self._loaded and trainer.limit_train_batches != 0:
                resume = Resume(trainer, self._loaded, self.held, self._data, self._position)
                with self.held.metrics.adding_to_saved_sums():
                    resume.run(stock, self._has_resumed)
            elif self._old_generators:
                start = partial(self._start_as_of_old, self.target.on_run_start)
                with replaced(self.target, on_run_start=start):
                    stock()
            else:
                stock()
        self._loaded = None

    def _has_resumed(self) -> None:
        self._loaded = None

    def _start_as_of_old(self, stock: Callable[[], None]) -> None:
        trainer, by_rank, self._old_generators = self._trainer, self._old_generators, []
        stock()
        if len(by_rank) != trainer.world_size or not by_rank[trainer.global_rank]:
            warn(f"{trainer.ckpt_path} has no random state for rank {trainer.global_rank}")
            return
        set_generator_states(by_rank[trainer.global_rank])
        epoch = self.target.epoch_loop
        start_batches = epoch.on_run_start

        def with_a_new_order(fetcher: Any) -> None:
            """An unbroken run starts its loader here, which draws a seed. This one did earlier."""
            epoch.on_run_start = start_batches
            if trainer.current_epoch > 0 and epoch.batch_progress.current.ready == 0:
                with self._data.following():
                    iter(fetcher)
            start_batches(fetcher)

        epoch.on_run_start = with_a_new_order
