"""Testing that a checkpoint is complete."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch.nn import Module

from .. import _core
from .._api.checkpoint import Checkpoint
from .._api.ranks import Ranks
from .._api.run import Run
from .._entries.digests import digest_of
from .._entries.global_generators import generator_states, generators_kept, remember_generators
from .._entries.lazy_loaders import loaders_in, only_read


class Trainer(Protocol):
    @property
    def checkpoint(self) -> Checkpoint: ...

    def step(self) -> object: ...


def _is_bookkeeping(attribute: str) -> bool:
    """PyTorch numbers a module's hooks and its FSDP state anew in each build."""
    is_hooks = "_hooks" in attribute and attribute in Module.__annotations__
    return is_hooks or attribute.startswith("__composable_api")


class Rehearsed(NamedTuple):
    """As the C++ class of that name."""

    trainer: Trainer

    def step(self) -> None:
        self.trainer.step()

    def run(self) -> Run:
        return self.trainer.checkpoint._run()

    def surroundings(self) -> tuple[dict[str, str], dict[str, str], dict[str, str]]:
        """Digests of the global generators, of members with a state_dict(), and of the rest."""
        added = self.trainer.checkpoint._objects
        with_state, others = {}, {}
        for name, value in getattr(self.trainer, "__dict__", {}).items():
            if isinstance(value, Checkpoint) or id(value) in map(id, added.values()):
                continue
            if hasattr(value, "state_dict") and not isinstance(value, type):
                with generators_kept(), only_read(loaders_in(value)):
                    with_state[name] = digest_of(value.state_dict(), {})
            else:
                others[name] = digest_of(value, {})
        for name, entry in added.items():
            if not hasattr(entry, "param_groups"):
                others |= {
                    f"{name}.{k}": digest_of(v, {})
                    for k, v in getattr(entry, "__dict__", {}).items()
                    if not _is_bookkeeping(k)
                }
        return {k: digest_of(v, {}) for k, v in generator_states().items()}, with_state, others


def rehearse(build: Callable[[], Trainer], steps: int = 4, *, ranks: Ranks | None = None) -> None:
    """Checks, in a unit test, that a checkpoint holds all that a run needs.

    `build()` returns a fresh object with a `checkpoint` and a `step()`. This takes `steps` steps,
    saves, and takes as many more. It then resumes in a fresh build, and rolls the first one back,
    and each must repeat those steps bit for bit. Otherwise it raises an Error with the code
    "diverged", which names what differed first and the likely cause. It raises the same if the
    run has an attribute with a state_dict(), such as a scheduler, that the resume did not restore.
    Other state that changes none of those steps goes unnoticed.

    It uses the temporary folder, and leaves no file behind. With `ranks` or DTensors it is
    collective, and the ranks must share that folder.
    """
    if not callable(build):
        raise TypeError("rehearse builds the run several times; pass its class, or a function")
    put_back = remember_generators()

    def built(rewind: bool) -> Rehearsed:
        if rewind:
            put_back()
        return Rehearsed(build())

    _core.rehearse(built, steps, None if ranks is None else ranks._core)
