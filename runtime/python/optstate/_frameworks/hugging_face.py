"""Hugging Face's Trainer. It has no public way into its checkpoints, so private methods serve."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import _core
from .._api.paths import StorageOptions
from .._api.read_write import write
from .accelerator import require_local, require_whole_replicas
from .hugging_face_weights import complete_weights
from .optimizers import NamedOptimizer, SavedState, read_state
from .ranks import joined_ranks, leader_of
from .takeover import Takeover, refuse_attach, replaced, warn

_OPTIMIZER, _SCHEDULER = "optimizer.pt", "scheduler.pt"
_JIT_MARKER = "checkpoint-is-incomplete.txt"
_WRITERS = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")


def _redirected(
    writer: Callable[..., None], folder: Path, save: _core.FolderSave
) -> Callable[..., None]:
    def write_staged(output_dir: str | None = None, *arguments: object, **keywords: object) -> None:
        if not save.is_finished and output_dir is not None and Path(output_dir) == folder:
            output_dir = str(save.staged)
        writer(output_dir, *arguments, **keywords)

    return write_staged


class _Trainer(Takeover):
    replaces = ("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler")
    methods = (*replaces, "_save_checkpoint", "_load_from_checkpoint", "_load_best_model")
    borrows = (*_WRITERS, "_get_output_dir", "_issue_warnings_after_load")

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._verified: dict[Path, SavedState] = {}

    def _optimizer(self) -> NamedOptimizer:
        trainer = self.target
        return NamedOptimizer(trainer.optimizer, {"": trainer.model}, [trainer.lr_scheduler])

    def _save_checkpoint(
        self, model: torch.nn.Module, trial: object, *arguments: object, **keywords: object
    ) -> None:
        trainer, args, state = self.target, self.target.args, self.target.state
        stock = partial(self.stock, "_save_checkpoint", model, trial, *arguments, **keywords)
        path = os.path.join(trainer._get_output_dir(trial=trial), f"checkpoint-{state.global_step}")
        if state.best_global_step and state.best_global_step == state.global_step:
            state.best_model_checkpoint = path  # Stock code does so only if the folder is there.
        if not args.save_only_model:
            ranks, leader = joined_ranks(args.world_size), leader_of(args, args.save_on_each_node)
            self._save_folder(
                Path(path), stock, _core.Meeting(ranks, Path(path).name, leader, True)
            )
            return
        if args.should_save:
            self._save_folder(Path(path), stock, _core.Meeting(None, "", 0, True))
        else:
            stock()
        trainer.accelerator.wait_for_everyone()  # Every rank may be about to load it as the best.

    def _save_folder(
        self, folder: Path, stock: Callable[[], object], meeting: _core.Meeting
    ) -> None:
        trainer, args = self.target, self.target.args
        if list(folder.glob("*")) == [folder / _JIT_MARKER]:  # A resume would pick that folder.
            (folder / _JIT_MARKER).unlink()
            folder.rmdir()
        purpose = str(args.process_index)
        with closing(_core.FolderSave(folder, folder.parent, purpose, meeting)) as save:
            writers = {name: _redirected(getattr(trainer, name), folder, save) for name in _WRITERS}
            write_random, write_state = writers["_save_rng_state"], trainer.state.save_to_json

            # Each rank finishes after its last file, before stock code pushes and rotates.
            def write_random_last(output_dir: str) -> None:
                write_random(output_dir)
                if not save.is_leader:
                    save.finish({_OPTIMIZER})

            def write_state_last(json_path: str) -> None:
                if save.is_finished or Path(json_path).parent != folder:
                    write_state(json_path)
                    return
                write_state(save.staged / Path(json_path).name)
                save.finish({_OPTIMIZER})

            with (
                replaced(trainer, **{**writers, "_save_rng_state": write_random_last}),
                replaced(trainer.state, save_to_json=write_state_last),
            ):
                stock()
            save.finish({_OPTIMIZER})

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.target.args.should_save:
            write(Path(output_dir, _OPTIMIZER), self._optimizer().state_dict(), format="torch")
            torch.save(self.target.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))

    def _read_optimizer(self, folder: Path) -> SavedState:
        return read_state(folder / _OPTIMIZER, self.target.args.device, self.target.optimizer)

    def _load_weights(
        self, folder: Path, method: str, *arguments: object, **keywords: object
    ) -> None:
        complete = partial(complete_weights, self.target.model, folder)
        with replaced(self.target, _issue_warnings_after_load=complete):
            self.stock(method, *arguments, **keywords)

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, *arguments: object, **keywords: object
    ) -> None:
        require_local("resume_from_checkpoint", resume_from_checkpoint, None)
        folder = Path(resume_from_checkpoint)
        _core.require_intact(folder, set())
        if self.target.is_in_train and (folder / _OPTIMIZER).exists():
            # Now, so that damage is found before the weights change.
            self._verified = {folder: self._read_optimizer(folder)}
        self._load_weights(
            folder, "_load_from_checkpoint", resume_from_checkpoint, *arguments, **keywords
        )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        saved = self._verified.pop(folder, None)
        if absent := [name for name in (_OPTIMIZER, _SCHEDULER) if not (folder / name).exists()]:
            warn(f"{folder} has no {absent[0]}, so the optimizer and the scheduler start afresh")
            return
        self._optimizer().load(saved or self._read_optimizer(folder))
        self.target.lr_scheduler.load_state_dict(torch.load(folder / _SCHEDULER, weights_only=True))

    def _load_best_model(self) -> None:
        folder = Path(self.target.state.best_model_checkpoint)
        _core.require_intact(folder, {_OPTIMIZER, _SCHEDULER})  # It needs neither.
        self._load_weights(folder, "_load_best_model")


def attach_hugging_face(trainer: Any, storage_options: StorageOptions) -> None:
    args = trainer.args
    require_whole_replicas(trainer.accelerator)
    if (
        args.fsdp
        or getattr(trainer, "is_distributed_loading_by_transformers", False)
        or args.parallel_mode.value == "sagemaker_model_parallel"
    ):
        refuse_attach("a sharded model is not supported; use one process or DDP")
    if getattr(args, "enable_jit_checkpoint", False) and args.world_size > 1:
        refuse_attach("enable_jit_checkpoint needs one process, since ranks may save other steps")
    require_local("output_dir", args.output_dir, storage_options)
    _Trainer(trainer).install()
