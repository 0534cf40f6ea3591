"""A Trainer's checkpoint folders, once they are in place."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import _core
from .._results import warn

_LIST = "optstate.json"


def _step_of(folder: Path) -> int:
    match = re.fullmatch("checkpoint-([0-9]+)", folder.name)
    return int(match[1]) if match and folder.is_dir() else -1


def set_later_steps_aside(saved: Path) -> None:
    """The Trainer resumes from the highest step, also if the run has gone back since."""
    later = sorted(
        (x for x in saved.parent.iterdir() if _step_of(x) > _step_of(saved)), key=_step_of
    )
    for folder in later:
        names = (f"abandoned-{folder.name}" + (f"-{i}" if i else "") for i in itertools.count())
        folder.rename(next(path for name in names if not (path := folder.with_name(name)).exists()))
    if later:
        warn(
            f"{saved} is the newest checkpoint now, so the names of those with higher steps, up to "
            f"{later[-1].name}, start with abandoned-; delete them when you no longer need them"
        )


def listed_in(folder: Path) -> list[str]:
    path = folder / _LIST
    return list(json.loads(path.read_bytes())["files"]) if path.exists() else []


def list_again(folder: Path, names: list[str], self_checked: set[str]) -> None:
    """The user's code may have changed or removed some."""
    if left := {name for name in names if (folder / name).is_file()}:
        _core.list_files(folder, left, self_checked)


@contextmanager
def open_to_edits(folder: Path, self_checked: set[str]) -> Iterator[None]:
    """Meanwhile there is no list, which would call the folder damaged after a kill or in a copy."""
    names = listed_in(folder)
    (folder / _LIST).unlink(missing_ok=True)
    yield
    list_again(folder, names, self_checked)
