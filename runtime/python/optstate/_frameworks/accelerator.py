"""Accelerate: save_state() and load_state()."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from .. import _core
from .._results import warn
from . import accelerator_shards as shards
from .accelerator_folders import count_on, folder_to_load, next_folder, require_local, root_of
from .accelerator_holdings import Preparing, holdings_of, loaders_of, note_load
from .holdings import Record, is_small, never_fatal, numbered
from .optimizers import read_state
from .options import Options
from .ranks import joined_ranks, leader_of
from .takeover import Takeover, replaced
from .trees import Trust, write_tree
from .weights import load_parts, shard_again


class _Accelerator(Takeover):
    methods = ("save_state", "load_state")

    def __init__(self, accelerator: Any, options: Options) -> None:
        super().__init__(accelerator)
        self._options = options

    def save_state(
        self, output_dir: str | None = None, *arguments: object, **keywords: object
    ) -> Path:
        if not self.target.project_configuration.automatic_checkpoint_naming:
            if output_dir is None:
                raise ValueError("save_state needs output_dir, or automatic_checkpoint_naming")
            require_local("output_dir", output_dir)
            folder = Path(output_dir)
            # One that exists may be the only place to write, or a file system of its own.
            home = folder if folder.is_dir() else folder.parent
            self._save(folder, home, folder.name, arguments, keywords)
            return folder
        root, (folder, surplus) = root_of(self.target), next_folder(self.target)
        self.target.wait_for_everyone()
        # Stock code takes whatever is in `root` for a checkpoint.
        home = root if root.resolve().is_mount() else root.resolve().parent
        self._save(folder, home, "", arguments, keywords)
        if self.target.is_main_process:
            # Stock code deletes first, and so a kill can leave it no checkpoint at all.
            _core.discard_folders(surplus, home)
        return folder

    def _save(
        self,
        folder: Path,
        home: Path,
        purpose: str,
        arguments: tuple[object, ...],
        keywords: dict[str, object],
    ) -> None:
        accelerator, project = self.target, self.target.project_configuration
        is_sharded = shards.is_sharded(accelerator)
        are_all_here = project.automatic_checkpoint_naming or is_sharded
        ranks = joined_ranks(accelerator.num_processes)
        leader = leader_of(accelerator, project.save_on_each_node)
        meeting = _core.Meeting(ranks, folder.name, leader, are_all_here)
        holdings = holdings_of(accelerator)
        ours = [] if is_sharded else accelerator._optimizers
        with closing(_core.FolderSave(folder, home, purpose, meeting)) as save:
            with (
                replaced(project, automatic_checkpoint_naming=False),
                replaced(accelerator, _optimizers=accelerator._optimizers if is_sharded else []),
            ):
                self.stock("save_state", str(save.staged), *arguments, **keywords)
            names = [numbered("optimizer", i, ".bin") for i in range(len(ours))]
            for name, optimizer in zip(names, ours, strict=True):
                state = holdings.named(optimizer).state_dict()
                if save.is_leader:
                    write_tree(save.staged / name, state)
            record = holdings.record(has_gradients=True, are_all_here=are_all_here)
            with never_fatal():
                record.own["is_in_step"] = accelerator.sync_gradients
                record.own["loaders"] = {i: x.state() for i, x in loaders_of(accelerator).items()}
                for path, custom in self._own_objects(save.staged):
                    if is_small(state := custom.state_dict()):
                        torch.save(state, path)
            record.write(save.staged, save.is_leader)
            save.finish({*names, *shards.self_checked(accelerator)})

    def _own_objects(self, folder: Path) -> list[tuple[Path, Any]]:
        """Stock code gives every rank the first one's."""
        rank = self.target.process_index
        objects = self.target._custom_objects if rank else ()
        return [(folder / f"optstate_rank_{rank}_object_{i}.pkl", x) for i, x in enumerate(objects)]

    def load_state(
        self,
        input_dir: str | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **keywords: object,
    ) -> None:
        accelerator, options = self.target, self._options
        folder = folder_to_load(accelerator, input_dir)
        _core.require_intact(folder, set())
        note_load(accelerator, folder, options.skipped)
        switch = 'pass load_kwargs={"weights_only": False}'
        trust = Trust((load_kwargs or {}).get("weights_only"), switch)
        for model in accelerator._models:
            shard_again(model)
        holdings, record = holdings_of(accelerator), Record.read(folder, trust)
        optimizers = [] if "optimizer" in options.skipped else accelerator._optimizers
        loads = []
        for i, named in enumerate(map(holdings.named, optimizers)):
            if shards.is_sharded(accelerator):
                path = shards.path_of(folder, "optimizer", i)
                loads.append(partial(shards.load_optimizer, path, named, options))
                continue
            path = folder / numbered("optimizer", i, ".bin")
            state = read_state(path, accelerator.device, named.optimizer, trust, options)
            loads.append(partial(named.load, state, options))
        if not options.concern_weights:  # They may change the shapes.
            for load in loads:
                load(dry_run=True)
        if record:
            holdings.restore(record, options, dry_run=True)
        has_positions = bool(record and "loaders" in record.own and accelerator._optimizers)
        self._load_the_rest(folder, has_positions, load_kwargs, keywords)
        for load in loads:
            load()
        if record:
            holdings.restore(record, options)
            self._restore_own(folder, record)
        elif not (folder / f"random_states_{accelerator.process_index}.pkl").exists():
            warn(f"{folder} has no random state for rank {accelerator.process_index}")
        count_on(accelerator)

    def _load_the_rest(
        self, folder: Path, has_positions: bool, load_kwargs: object, keywords: dict[str, object]
    ) -> None:
        accelerator, options = self.target, self._options
        hidden = {"_optimizers", *(f"_{part}s" for part in options.skipped)} - {"_loaders"}
        hidden |= {"_dataloaders"} if has_positions or "loader" in options.skipped else set()
        if shards.is_sharded(accelerator):
            hidden.add("_models")
            for i, model in enumerate(accelerator._models):
                shards.load_model(shards.path_of(folder, "pytorch_model_fsdp", i), model, options)
        hook = accelerator.register_load_state_pre_hook(self._load_weights)
        with hook, replaced(accelerator, **{name: [] for name in hidden}):
            more = {"load_kwargs": load_kwargs} if load_kwargs else {}
            self.stock("load_state", str(folder), **more, **keywords)

    def _load_weights(self, models: list[Module], folder: str) -> None:
        """Stock code loads what the last hook leaves in the list."""
        for i, model in enumerate(models if self._options.concern_weights else ()):
            path = Path(folder, numbered("model", i, ".safetensors"))
            path = path if path.exists() else Path(folder, numbered("pytorch_model", i, ".bin"))
            load_parts(path, {"": model}, self._options)
        if self._options.concern_weights:
            models.clear()

    def _restore_own(self, folder: Path, record: Record) -> None:
        accelerator = self.target
        accelerator.sync_gradients = record.own.get("is_in_step", True)
        is_wanted = accelerator._optimizers and "loader" not in self._options.skipped
        states = record.own.get("loaders", {}) if is_wanted else {}  # Not for inference.
        for i, loader in loaders_of(accelerator).items():
            if i in states:
                loader.load(states[i], record.where)
        for path, custom in self._own_objects(folder) if record.own else ():
            if path.exists():  # As stock code loads the first rank's.
                custom.load_state_dict(torch.load(path, map_location="cpu", weights_only=False))


def attach_accelerator(accelerator: Any, options: Options) -> None:
    shards.require_supported(accelerator)
    require_local("project_dir", accelerator.project_dir, options.storage)
    takeovers = [_Accelerator(accelerator, options), Preparing(accelerator)]
    joined_ranks(accelerator.num_processes)  # Now, since the main process may save alone.
    holdings_of(accelerator)
    loaders_of(accelerator)
    for takeover in takeovers:
        takeover.install()
