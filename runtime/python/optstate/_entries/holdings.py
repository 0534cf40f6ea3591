"""What an object holds, seen without running any of its code."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from .. import _core

# Beyond these lies data, such as a dataset's rows, and no state.
_DEEPEST = 5
_LONGEST = 256


def _items_of(value: object) -> Iterable[object] | None:
    if isinstance(value, dict | list | tuple) and len(value) <= _LONGEST:
        return value.values() if isinstance(value, dict) else value
    return None


def held_by(holder: object) -> list[object]:
    """It and its attributes, and what those hold. A value is listed once for each place."""
    found, seen, start = [holder], set(), 0
    for _ in range(_DEEPEST):
        level, start = found[start:], len(found)
        for value in level:
            if id(value) in seen or isinstance(
                value, Tensor | Module | Optimizer | ModuleType | type
            ):
                continue
            seen.add(id(value))
            attributes = (
                object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
            )
            found += _items_of(value) or attributes.values()
    return found


def changes_in(
    state: object, old: object, around: tuple[object, ...] = ()
) -> Iterator[tuple[object, ...]]:
    """Each leaf that differs from the old state's, followed by the containers that it is in."""
    if isinstance(state, dict) and state and _items_of(state):
        for key, item in state.items():
            before = old.get(key, old) if isinstance(old, Mapping) else old
            yield from changes_in(item, before, (state, *around))
    elif isinstance(state, list | tuple) and _items_of(state):
        olds = (
            old if isinstance(old, list | tuple) and len(old) == len(state) else [()] * len(state)
        )
        for item, before in zip(state, olds, strict=True):
            yield from changes_in(item, before, (state, *around))
    elif type(state) is not type(old) or not _core.is_kept(state, old):
        yield state, *around


def has_taken(changes: list[tuple[object, ...]], before: list[object], after: list[object]) -> bool:
    """Whether an object now holds each of those leaves, or a copy of it, in a new place."""
    gained = Counter(map(id, after)) - Counter(map(id, before))
    for leaf, *around in changes:
        if any(gained[id(container)] for container in around):
            continue
        alike = (item for item in after if type(item) is type(leaf) and gained[id(item)])
        kept = (
            leaf if gained[id(leaf)] else next((x for x in alike if _core.is_kept(leaf, x)), after)
        )
        if kept is after:
            return False
        gained[id(kept)] -= 1
    return True
