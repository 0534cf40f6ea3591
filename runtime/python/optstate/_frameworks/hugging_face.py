"""Hugging Face's Trainer. It has no public way into its checkpoints, so private methods serve."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import _core
from .._results import warn
from . import accelerator_shards as shards
from .accelerator_folders import require_local
from .hugging_face_folders import list_again, listed_in, set_later_steps_aside
from .hugging_face_holdings import holdings_of
from .hugging_face_loop import TRUST, Loop
from .hugging_face_weights import complete_weights, weights_in
from .optimizers import SavedState, read_state
from .options import Options
from .ranks import joined_ranks, leader_of
from .takeover import Takeover, is_users_own, refuse_attach, replaced
from .trees import write_tree
from .weights import load_parts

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

    def __init__(self, trainer: Any, options: Options, loop: Loop) -> None:
        super().__init__(trainer)
        self._options = options
        self._loop = loop
        self._verified: dict[Path, SavedState] = {}

    @property
    def _is_sharded(self) -> bool:
        return shards.is_sharded(self.target.accelerator)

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
            meeting = _core.Meeting(ranks, Path(path).name, leader, True)
            self._save_folder(Path(path), stock, meeting)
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
        checked = {_OPTIMIZER, *shards.self_checked(trainer.accelerator)}
        purpose = str(args.process_index)
        with closing(_core.FolderSave(folder, folder.parent, purpose, meeting)) as save:
            writers = {name: _redirected(getattr(trainer, name), folder, save) for name in _WRITERS}
            write_random, write_state = writers["_save_rng_state"], trainer.state.save_to_json

            def finish() -> None:
                if save.is_finished:
                    return
                save.finish(checked)
                if save.is_leader:
                    set_later_steps_aside(folder)

            # Each rank finishes after its last file, before stock code pushes and rotates.
            def write_random_last(output_dir: str) -> None:
                write_random(output_dir)
                if not save.is_finished:
                    self._loop.record().write(save.staged, save.is_leader)
                if not save.is_leader:
                    finish()

            def write_state_last(json_path: str) -> None:
                is_ours = not save.is_finished and Path(json_path).parent == folder
                write_state(save.staged / Path(json_path).name if is_ours else json_path)
                if is_ours:
                    finish()

            with (
                replaced(trainer, **{**writers, "_save_rng_state": write_random_last}),
                replaced(trainer.state, save_to_json=write_state_last),
            ):
                stock()
            finish()
        if args.should_save and is_users_own(trainer, "_save_checkpoint"):
            list_again(folder, listed_in(folder), checked)
        self._loop.just_saved(folder, checked)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        trainer = self.target
        if self._is_sharded:
            self.stock("_save_optimizer_and_scheduler", output_dir)
        elif trainer.args.should_save:
            state = holdings_of(trainer).named(trainer.optimizer).state_dict()
            write_tree(Path(output_dir, _OPTIMIZER), state)
            torch.save(trainer.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))

    def _read_optimizer(self, folder: Path) -> SavedState:
        device, optimizer = self.target.args.device, self.target.optimizer
        return read_state(folder / _OPTIMIZER, device, optimizer, TRUST, self._options)

    def _load_weights(
        self, folder: Path, method: str, *arguments: object, **keywords: object
    ) -> None:
        model = self.target.model
        is_adapter = hasattr(model, "peft_config")  # Its files have names of their own.
        own = shards.path_of(folder, "pytorch_model_fsdp", 0)
        if self._is_sharded and not is_adapter and own.exists():
            shards.load_model(own, model, self._options)
        elif (self._options.concern_weights or self._is_sharded) and not is_adapter:
            load_parts(weights_in(folder), {"": model}, self._options)
        else:
            complete = partial(complete_weights, model, folder)
            with replaced(self.target, _issue_warnings_after_load=complete):
                self.stock(method, *arguments, **keywords)

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, *arguments: object, **keywords: object
    ) -> None:
        require_local("resume_from_checkpoint", resume_from_checkpoint)
        folder = Path(resume_from_checkpoint)
        _core.require_intact(folder, set())
        is_wanted = self.target.is_in_train and "optimizer" not in self._options.skipped
        if is_wanted and (folder / _OPTIMIZER).exists():
            # Now, so that damage is found before the weights change.
            self._verified = {folder: self._read_optimizer(folder)}
        self._load_weights(
            folder, "_load_from_checkpoint", resume_from_checkpoint, *arguments, **keywords
        )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        trainer, options = self.target, self._options
        holdings = holdings_of(trainer)
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        saved = self._verified.pop(folder, None)
        whole = folder / _OPTIMIZER
        own = shards.path_of(folder, "optimizer", 0) if self._is_sharded else whole
        own = whole if not own.exists() else own
        if absent := [path.name for path in (own, folder / _SCHEDULER) if not path.exists()]:
            warn(f"{folder} has no {absent[0]}, so the optimizer and the scheduler start afresh")
            return
        named = holdings.named(trainer.optimizer)
        if "optimizer" not in options.skipped and self._is_sharded:
            shards.load_optimizer(own, named, options)
        elif "optimizer" not in options.skipped:
            named.load(saved or self._read_optimizer(folder), options)
        if "scheduler" not in options.skipped:
            trainer.lr_scheduler.load_state_dict(TRUST.read(folder / _SCHEDULER))

    def _load_best_model(self) -> None:
        folder = Path(self.target.state.best_model_checkpoint)
        _core.require_intact(folder, {_OPTIMIZER, _SCHEDULER})  # It needs neither.
        self._load_weights(folder, "_load_best_model")


def attach_hugging_face(trainer: Any, options: Options) -> None:
    args = trainer.args
    shards.require_supported(trainer.accelerator)
    if (
        (args.fsdp and not shards.is_sharded(trainer.accelerator))
        or getattr(trainer, "is_distributed_loading_by_transformers", False)
        or args.parallel_mode.value == "sagemaker_model_parallel"
    ):
        refuse_attach("this way of sharding is not supported; use one process, DDP or FSDP2")
    if shards.is_sharded(trainer.accelerator) and hasattr(trainer.model, "peft_config"):
        refuse_attach("a peft model with FSDP2 is not supported; use one process or DDP")
    if getattr(args, "enable_jit_checkpoint", False) and args.world_size > 1:
        refuse_attach("enable_jit_checkpoint needs one process, since ranks may save other steps")
    require_local("output_dir", args.output_dir, options.storage)
    loop = Loop(trainer, options)
    _Trainer(trainer, options, loop).install()
    loop.install()
