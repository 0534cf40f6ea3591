"""Testing that a checkpoint is complete."""

import warnings
from collections.abc import Callable
from typing import Any, Protocol

from .. import _core
from .._api.checkpoint import Checkpoint
from .._api.paths import Path
from .._entries.attributes import attributes_of, digest_of
from .._entries.global_generators import generator_states, generators_kept, set_generator_states
from .._results import refuse


class Run(Protocol):
    @property
    def checkpoint(self) -> Checkpoint: ...

    def step(self) -> object: ...


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and not isinstance(value, type)


class _Rehearsed:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.step = run.step
        self.left_out: dict[str, str] | None = None
        """The digest of each state_dict() that was not added, as of its first save or load."""

    def save(self, path: Path) -> None:
        self._run.checkpoint.save(path)

    def load(self, path: Path) -> None:
        with warnings.catch_warnings():  # Whether what they warn of matters is about to be seen.
            warnings.filterwarnings("ignore", "optstate: ")
            self._run.checkpoint.load(path)

    def adapters(self) -> list[tuple[str, Any]]:
        return self._run.checkpoint._prepare(None)[0]

    def surroundings(self) -> dict[str, str]:
        found = {
            f"{name}, which was not added": digest_of(state, {})
            for name, state in generator_states().items()
        }
        for name, digest in self._digests_not_added().items():
            found[f"the run's {name}, which was not added"] = digest
        for entry_name, entry in self._run.checkpoint._objects.items():
            for name, digest in attributes_of(entry, {}).items():
                found[f"{entry_name}.{name}, an attribute outside state_dict()"] = digest
        return found

    def _digests_not_added(self) -> dict[str, str]:
        """Of the run's own attributes."""
        added = set(map(id, self._run.checkpoint._objects.values()))
        attributes = getattr(self._run, "__dict__", {})
        with generators_kept():
            digests = {
                name: digest_of(value.state_dict() if _has_state(value) else value, {})
                for name, value in attributes.items()
                if id(value) not in added and not isinstance(value, Checkpoint)
            }
        if self.left_out is None:
            self.left_out = {
                n: digest for n, digest in digests.items() if _has_state(attributes[n])
            }
        return digests


def rehearse(build: Callable[[], Run], steps: int = 4) -> None:
    """Checks, in a unit test, that a checkpoint holds all that a run needs.

    `build()` returns a fresh object with a `checkpoint` and a `step()`. This takes `steps` steps,
    saves, and takes as many more. It then resumes in a fresh build, and rolls the first one back,
    and each must repeat those steps bit for bit. Otherwise it raises an Error with the code
    "diverged", which names what differed first and the likely cause. It raises the same if the
    run has an attribute with a state_dict(), such as a scheduler, that the resume did not restore.
    Other state that changes none of those steps goes unnoticed.

    It works on one process, uses the temporary folder, and leaves no file behind.
    """
    if not callable(build):
        raise TypeError("rehearse builds the run several times; pass its class, or a function")
    at_first = generator_states()
    runs: list[_Rehearsed] = []

    def built(rewind: bool) -> _Rehearsed:
        if rewind:
            set_generator_states(at_first)
        runs.append(_Rehearsed(build()))
        return runs[-1]

    _core.rehearse(built, steps)
    # A scheduler may first act long after these steps, and an average of the weights never does.
    saved, resumed = (run.left_out or {} for run in runs)
    if lost := [name for name, digest in saved.items() if resumed.get(name) != digest]:
        why = f"a resume does not restore the run's {', '.join(lost)}; add it to the checkpoint"
        refuse("diverged", "the checkpoint is incomplete", why)
