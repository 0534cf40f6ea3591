"""Accelerate: save_state() and load_state()."""

import os
import re
from contextlib import closing
from pathlib import Path
from typing import Any

from .. import _core
from .._api.paths import StorageOptions, is_url
from .._api.read_write import write
from .._results import refuse
from .optimizers import NamedOptimizer, read_state
from .ranks import joined_ranks, leader_of
from .takeover import Takeover, refuse_attach, replaced, warn


def require_whole_replicas(accelerator: Any) -> None:
    kind = accelerator.distributed_type.value
    if kind != "NO" and not kind.startswith("MULTI_"):
        refuse_attach(f"{kind} is not supported; use one process or DDP")
    parallelism = getattr(accelerator, "parallelism_config", None)
    if parallelism is not None and parallelism.total_size != parallelism.dp_replicate_size:
        refuse_attach("a parallelism_config that shards is not supported; use one process or DDP")


def require_local(name: str, path: object, storage_options: StorageOptions) -> None:
    if is_url(path):
        refuse("unsupported", str(path), f"is a URL, but {name} can only be a local folder")
    if storage_options is not None:
        refuse_attach(f"storage_options are for URLs, but {name} can only be a local folder")


def _oldest_first(root: Path) -> list[Path]:
    numbers = {
        path: int(number[0])
        for path in root.glob("*")
        if not path.name.startswith("_optstate-") and (number := re.search("[0-9]+", path.name))
    }
    return sorted(numbers, key=numbers.__getitem__)


class _Accelerator(Takeover):
    methods = ("save_state", "load_state")
    borrows = ("_models", "_optimizers", "_schedulers")

    def _optimizers_by_file(self) -> dict[str, NamedOptimizer]:
        accelerator = self.target
        models = {f"model_{i}." if i else "": model for i, model in enumerate(accelerator._models)}
        return {
            f"optimizer_{i}.bin" if i else "optimizer.bin": NamedOptimizer(
                optimizer, models, accelerator._schedulers
            )
            for i, optimizer in enumerate(accelerator._optimizers)
        }

    def _root(self) -> Path:
        return Path(self.target.project_dir, "checkpoints")

    def save_state(
        self, output_dir: str | None = None, *arguments: object, **keywords: object
    ) -> Path:
        project = self.target.project_configuration
        if not project.automatic_checkpoint_naming:
            if output_dir is None:
                raise ValueError("save_state needs output_dir, or automatic_checkpoint_naming")
            require_local("output_dir", output_dir, None)
            folder = Path(output_dir)
            # One that exists may be the only place to write, or a file system of its own.
            home = folder if folder.is_dir() else folder.parent
            self._save(folder, home, folder.name, arguments, keywords)
            return folder
        root = self._root()
        root.mkdir(parents=True, exist_ok=True)
        folder = root / f"checkpoint_{project.iteration}"
        old = _oldest_first(root)
        limit = project.total_limit
        surplus = [] if limit is None else old[: max(0, len(old) + 1 - limit)]
        if folder in old and folder not in surplus:
            raise ValueError(f"{folder} already exists; set project_configuration.iteration")
        self.target.wait_for_everyone()
        # Stock code takes whatever is in `root` for a checkpoint.
        home = root if root.resolve().is_mount() else root.resolve().parent
        self._save(folder, home, "", arguments, keywords)
        if self.target.is_main_process:
            # Stock code deletes first, and so a kill can leave it no checkpoint at all.
            _core.discard_folders([path for path in surplus if path != folder], home)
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
        ranks = joined_ranks(accelerator.num_processes)
        leader = leader_of(accelerator, project.save_on_each_node)
        meeting = _core.Meeting(ranks, folder.name, leader, project.automatic_checkpoint_naming)
        optimizers = self._optimizers_by_file()
        with closing(_core.FolderSave(folder, home, purpose, meeting)) as save:
            with (
                replaced(project, automatic_checkpoint_naming=False),
                replaced(accelerator, _optimizers=[]),
            ):
                self.stock("save_state", str(save.staged), *arguments, **keywords)
            for name, optimizer in optimizers.items():
                state = optimizer.state_dict()
                if save.is_leader:
                    write(save.staged / name, state, format="torch")
            save.finish(set(optimizers))

    def load_state(
        self, input_dir: str | None = None, *arguments: object, **keywords: object
    ) -> None:
        accelerator = self.target
        if input_dir is not None:
            require_local("input_dir", input_dir, None)
            folder = Path(os.path.expanduser(input_dir))
        elif not accelerator.project_configuration.automatic_checkpoint_naming:
            raise ValueError("load_state needs input_dir, or automatic_checkpoint_naming")
        elif checkpoints := _oldest_first(self._root()):
            folder = checkpoints[-1]
        else:
            raise FileNotFoundError(f"{self._root()} holds no checkpoint")
        if not folder.is_dir():
            raise ValueError(f"there is no checkpoint folder at {folder}")
        _core.require_intact(folder, set())
        loads = [
            (named, read_state(folder / name, accelerator.device, named.optimizer))
            for name, named in self._optimizers_by_file().items()
        ]
        for named, saved in loads:
            named.load(saved, dry_run=True)
        with replaced(accelerator, _optimizers=[]):
            self.stock("load_state", str(folder), *arguments, **keywords)
        for named, saved in loads:
            named.load(saved)
        if not (folder / f"random_states_{accelerator.process_index}.pkl").exists():
            warn(f"{folder} has no random state for rank {accelerator.process_index}")


def attach_accelerator(accelerator: Any, storage_options: StorageOptions) -> None:
    require_whole_replicas(accelerator)
    require_local("project_dir", accelerator.project_dir, storage_options)
    takeover = _Accelerator(accelerator)
    joined_ranks(accelerator.num_processes)  # Now, since the main process may save alone.
    takeover.install()
