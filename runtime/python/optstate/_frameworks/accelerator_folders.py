"""Accelerate's numbered checkpoint folders."""

import os
import re
from pathlib import Path
from typing import Any

from .._api.paths import StorageOptions, is_url
from .._results import refuse
from .takeover import refuse_attach


def require_local(name: str, path: object, storage_options: StorageOptions = None) -> None:
    if is_url(path):
        refuse("unsupported", str(path), f"is a URL, but {name} can only be a local folder")
    if storage_options is not None:
        refuse_attach(f"storage_options are for URLs, but {name} can only be a local folder")


def root_of(accelerator: Any) -> Path:
    return Path(accelerator.project_dir, "checkpoints")


def numbered_in(root: Path) -> dict[Path, int]:
    """The oldest comes first."""
    numbers = {
        path: int(number[0])
        for path in root.glob("*")
        if not path.name.startswith("_optstate-") and (number := re.search("[0-9]+", path.name))
    }
    return dict(sorted(numbers.items(), key=lambda item: item[1]))


def count_on(accelerator: Any) -> None:
    """Stock code counts from 0 in each run, and takes the highest number for the newest."""
    project = accelerator.project_configuration
    if project.automatic_checkpoint_naming:
        highest = max(numbered_in(root_of(accelerator)).values(), default=-1)
        project.iteration = max(project.iteration, highest + 1)


def next_folder(accelerator: Any) -> tuple[Path, list[Path]]:
    """And those that must then go."""
    project, root = accelerator.project_configuration, root_of(accelerator)
    root.mkdir(parents=True, exist_ok=True)
    old, limit = list(numbered_in(root)), project.total_limit
    surplus = [] if limit is None else old[: max(0, len(old) + 1 - limit)]
    folder = root / f"checkpoint_{project.iteration}"
    if folder in old and folder not in surplus:
        raise ValueError(f"{folder} already exists; set project_configuration.iteration")
    count_on(accelerator)
    return root / f"checkpoint_{project.iteration}", surplus


def folder_to_load(accelerator: Any, input_dir: str | None) -> Path:
    if input_dir is not None:
        require_local("input_dir", input_dir)
        folder = Path(os.path.expanduser(input_dir))
    elif not accelerator.project_configuration.automatic_checkpoint_naming:
        raise ValueError("load_state needs input_dir, or automatic_checkpoint_naming")
    elif checkpoints := numbered_in(root_of(accelerator)):
        *_, folder = checkpoints
    else:
        raise FileNotFoundError(f"{root_of(accelerator)} holds no checkpoint")
    if not folder.is_dir():
        raise ValueError(f"there is no checkpoint folder at {folder}")
    return folder
