"""Calling one of Lightning's hooks for only some of those who have it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from .._results import warn
from .._values.classes import is_a
from .takeover import do_nothing, replaced


def owners_of(trainer: Any) -> list[Any]:
    return [*trainer.callbacks, trainer.lightning_module]


def has_hook(owner: object, hook: str) -> bool:
    """Other than the empty one that it inherits."""
    return not getattr(type(owner), hook).__qualname__.startswith(("Callback.", "ModelHooks."))


def split_by_labels(trainer: Any, labels: Iterable[str]) -> tuple[list[Any], list[Any]]:
    """The owners that the profiler was told of by those labels, and the others."""
    left = list(labels)
    named: list[Any] = []
    others: list[Any] = []
    for owner in owners_of(trainer):
        label = label_of(owner, trainer)
        (named if label in left else others).append(owner)
        if label in left:
            left.remove(label)
    return named, others


def label_of(owner: Any, trainer: Any) -> str:
    if owner is trainer.lightning_module:
        return f"[LightningModule]{type(owner).__name__}"
    return f"[Callback]{owner.state_key}"


def _tolerated(call: Callable[..., None], name: str, *arguments: object) -> None:
    try:
        call(*arguments)
    except Exception as error:
        warn(f"{name} needs what the saved run had in memory, so it is left out once: {error!r}")


@contextmanager
def only_for(trainer: Any, hook: str, owners: list[Any]) -> Iterator[None]:
    """Stock code leaves such a call out of a resume, so its failure must not end the run."""
    with ExitStack() as stack:
        for owner in owners_of(trainer):
            name = f"{type(owner).__name__}.{hook}"
            is_wanted = any(owner is each for each in owners)
            call = partial(_tolerated, getattr(owner, hook), name) if is_wanted else do_nothing
            if is_wanted and is_a(owner, "ModelCheckpoint"):
                # The saved run may have written this very file before it ended.
                stack.enter_context(replaced(owner, _enable_version_counter=False))
            elif has_hook(owner, hook):
                stack.enter_context(replaced(owner, **{hook: call}))
        yield
