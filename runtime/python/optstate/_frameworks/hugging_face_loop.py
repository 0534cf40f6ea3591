"""Where the Trainer's loop is when it saves, and bringing a resumed one to that very point."""

import time
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import _core
from .._api.read_write import write
from .._entries.global_generators import generators_kept, load_generators, saved_generators
from .._entries.protocol import StateDict
from .._results import warn
from .accelerator_loaders import Prepared, follow, is_prepared
from .holdings import Record, never_fatal
from .hugging_face_folders import open_to_edits
from .hugging_face_holdings import (
    callback_states,
    has_lost_patience,
    holdings_of,
    restore_callbacks,
    uncleared_parameters,
)
from .loaders import keeps_workers
from .options import Options
from .takeover import Takeover, do_nothing, is_users_own, replaced
from .trees import Trust

TRUST = Trust(None, "allow its classes with torch.serialization.add_safe_globals()")


class Loop(Takeover):
    methods = ("_inner_training_loop", "get_batch_samples")

    def __init__(self, trainer: Any, options: Options) -> None:
        super().__init__(trainer)
        self._options = options
        self._start()

    def _start(self) -> None:
        self._resumed: Record | None = None
        self._point: StateDict | None = None
        """Of the saved run, until this one has come there."""
        self._before_step: StateDict = {}
        self._at_epoch_end: StateDict | None = None
        self._epoch = self._batches = 0
        self._has_stopped = False
        self._saved: tuple[Path, set[str]] | None = None

    def _loader(self) -> Prepared | None:
        loader = self.target.callback_handler.train_dataloader
        return follow(loader) if is_prepared(loader) else None

    def _inner_training_loop(self, batch_size: int | None = None, **keywords: Any) -> Any:
        trainer, path = self.target, keywords.get("resume_from_checkpoint")
        self._start()
        self._ignored_keys = keywords.get("ignore_keys_for_eval")
        if path is not None:
            if trainer.is_fsdp_enabled:  # It has not looked at the folder yet.
                _core.require_intact(path, set())
            self._resumed = Record.read(Path(path), TRUST)
        hooks = {"_init_training_state": self._init_training_state}
        with (
            replaced(trainer.callback_handler, call_event=self._call_event),
            replaced(trainer, **hooks if hasattr(trainer, "_init_training_state") else {}),
            ExitStack() as self._until_end,
        ):
            return self.stock("_inner_training_loop", batch_size, **keywords)

    def _saved_point(self) -> StateDict | None:
        """If the data is still divided as it was."""
        record, trainer = self._resumed, self.target
        if not record or "point" not in record.own or trainer.args.ignore_data_skip:
            return None
        saved, live = record.shared["division"], _division_of(trainer)
        return (
            record.own["point"] if saved == live and "loader" not in self._options.skipped else None
        )

    def _init_training_state(self, max_steps: int, per_epoch: int, *more: Any, **keys: Any) -> Any:
        """Stock code takes a stream without a length for one epoch, however often it has ended."""
        place = self.stock("_init_training_state", max_steps, per_epoch, *more, **keys)
        point = self._saved_point()
        if point is None or not _has_run_out(point):
            return place
        if _is_in_pass(point):
            return point["epoch"], point["batches"]
        return point["epoch"] + (not point["is_before_step"]), 0

    def _call_event(self, event: str, args: Any, state: Any, control: Any, **keywords: Any) -> Any:
        trainer = self.target
        stock = partial(type(trainer.callback_handler).call_event, trainer.callback_handler, event)
        control = self._finish_saved_epoch() if event == "on_epoch_begin" else control
        if self._has_stopped and event.startswith("on_epoch_"):
            return control
        if event == "on_epoch_begin":
            self._batches = self._point["batches"] if self._point else 0
            self._at_epoch_end = None
        elif event == "on_epoch_end":
            self._at_epoch_end = {}
            with never_fatal():
                self._at_epoch_end = self._point_now() | {"is_cut_short": True}
        elif event == "on_save" and self._saved:
            return self._on_save(partial(stock, args, state, control, **keywords))
        control = stock(args, state, control, **keywords)
        if event == "on_train_begin":
            trainer.control = control
            self._begin()
            return control if args.eval_on_start else self._finish_saved_epoch()
        return control

    def _begin(self) -> None:
        trainer, record = self.target, self._resumed
        holdings = holdings_of(trainer)
        holdings.warn_of_unshared_parameters()
        if not self._loader():
            warn(
                "a resume will not be exact unless get_train_dataloader() calls accelerator.prepare"
            )
        if trainer.state.global_step:
            restore_callbacks(trainer, trainer.state.stateful_callbacks)
        if record:
            holdings.restore(record, self._options)
            pairs = zip(uncleared_parameters(trainer), record.own.get("sums", ()), strict=False)
            for param, gradient in pairs:
                if gradient is not None and gradient.shape == param.shape:
                    param.grad = gradient.to(param)
            self._point = self._saved_point() if self._loader() else None
        if (
            self._point
            and _has_run_out(self._point)
            and not hasattr(trainer, "_init_training_state")
        ):
            self._point = None
            warn("this transformers cannot resume a stream that has ended once; upgrade it")
        if self._point and record:
            self._until_end.enter_context(replaced(trainer, _load_rng_state=do_nothing))
            path = _after_save_file(Path(record.where), trainer)
            after = TRUST.read(path) if path.exists() else {}
            if after.get("step") == self._point["step"] and "is_cut_short" not in self._point:
                self._point |= after

    def _finish_saved_epoch(self) -> Any:
        """Stock code starts with the next one, and leaves out what was due at the end of this."""
        trainer, point = self.target, self._point
        if point and not _is_in_pass(point) and not point["is_before_step"]:
            self._go_to(point)
            if not point["has_ended_epoch"]:
                handler, control = trainer.callback_handler, trainer.control
                trainer.control = handler.on_epoch_end(trainer.args, trainer.state, control)
                self._evaluate_and_save()
            if trainer.control.should_training_stop:  # The loop looks only after a whole step.
                self._has_stopped = True
                quiet = replaced(trainer, _maybe_log_save_evaluate=do_nothing)
                self._until_end.enter_context(quiet)
        return trainer.control

    def _go_to(self, point: StateDict) -> None:
        trainer, self._point = self.target, None
        loader = self._loader()
        if loader and self._resumed:
            loader.load(point["loader"] | {"epoch": point["epoch"]}, self._resumed.where)
        self._epoch = point["epoch"]
        with generators_kept():
            for key in point["started"]:
                evaluation = trainer.get_eval_dataloader(None if key == "eval" else key)
                iter(evaluation.base_dataloader)
        restore_callbacks(trainer, point["callbacks"])
        load_generators(point["generators"])
        control = trainer.control
        control.should_evaluate, control.should_save = point["should_evaluate"], False
        if control.should_evaluate:
            self._evaluate_and_save()
        is_done = trainer.state.global_step >= trainer.state.max_steps
        trainer.control.should_training_stop |= is_done or has_lost_patience(trainer)

    def _evaluate_and_save(self) -> None:
        trainer = self.target
        loss, model = torch.zeros((), device=trainer.args.device), trainer.model_wrapped
        trial, epoch, keys = trainer._trial, self._epoch, self._ignored_keys
        trainer._maybe_log_save_evaluate(loss, None, model, trial, epoch, keys, time.time())

    def get_batch_samples(self, *arguments: object, **keywords: object) -> Any:
        trainer = self.target
        if self._point:
            self._go_to(self._point)
        elif not self._batches:  # It has just told its loader.
            self._epoch = getattr(trainer.callback_handler.train_dataloader, "iteration", 0)
        if self._resumed and not self._before_step and trainer.control.should_training_stop:
            return [], None
        with never_fatal():
            self._before_step = self._point_now() | {"is_before_step": True}
        batches, *rest = self.stock("get_batch_samples", *arguments, **keywords)
        self._batches += len(batches)
        return batches, *rest

    def _point_now(self) -> StateDict:
        trainer, loader = self.target, self._loader()
        evaluating = getattr(trainer, "_eval_dataloaders", {}).items()
        return {
            "step": trainer.state.global_step,
            "epoch": self._epoch,
            "batches": self._batches,
            "loader": loader.state() if loader else None,
            "generators": saved_generators(),
            "callbacks": callback_states(trainer),
            "started": [k for k, each in evaluating if keeps_workers(each.base_dataloader)],
            "is_before_step": False,
            "has_ended_epoch": self._at_epoch_end is not None,
            "should_evaluate": False,
        }

    def record(self) -> Record:
        trainer = self.target
        record = holdings_of(trainer).record(has_gradients=False, are_all_here=True)
        record.shared["division"] = _division_of(trainer)
        record.own["sums"] = [param.grad for param in uncleared_parameters(trainer)]
        with never_fatal():
            point = self._point or self._point_now()
            point["should_evaluate"] = trainer.control.should_evaluate
            # A signal's save may come in the middle of a step, which a resume takes again.
            if self._before_step.get("step") == point["step"] and not point["has_ended_epoch"]:
                point = self._before_step
            elif self._at_epoch_end and point["loader"] and _is_in_pass(point):
                point = self._at_epoch_end  # A longer run would not have ended it.
            record.own.update({"point": point} if point["loader"] else {})
        return record

    def just_saved(self, folder: Path, self_checked: set[str]) -> None:
        self._saved = folder, self_checked
        _after_save_file(folder, self.target).unlink(missing_ok=True)

    def _on_save(self, call: Any) -> Any:
        trainer, saved, self._saved = self.target, self._saved, None
        callbacks = trainer.callback_handler.callbacks
        if not saved or not any(is_users_own(each, "on_save") for each in callbacks):
            return call()
        before = {"generators": saved_generators(), "callbacks": callback_states(trainer)}
        with open_to_edits(*saved) if trainer.args.should_save else nullcontext():
            control = call()
        after = {"generators": saved_generators(), "callbacks": callback_states(trainer)}
        if saved[0].is_dir() and not _core.is_kept(before, after):
            with never_fatal():
                step = {"step": trainer.state.global_step}
                write(_after_save_file(saved[0], trainer), after | step, format="torch")
        return control


def _is_in_pass(point: StateDict) -> bool:
    return "pass" in point["loader"]["position"]


def _has_run_out(point: StateDict) -> bool:
    """Whether it has no length, and has come to its end at least once."""
    has_ended = point["epoch"] > 0 or not (_is_in_pass(point) or point["is_before_step"])
    return has_ended and point["loader"]["position"]["shape"][0] is None


def _after_save_file(folder: Path, trainer: Any) -> Path:
    """For what on_save() has drawn or counted."""
    return folder / f"optstate_rank_{trainer.args.process_index}_after.pt"


def _division_of(trainer: Any) -> list[int]:
    args = trainer.args
    return [args.world_size, args.train_batch_size, args.gradient_accumulation_steps]
