"""Comparing the state that an object was given with the state that it reports."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from .. import _core
from .._values.dtensor import local_of
from .._values.subclasses import attributes_of_tensor, has_parts

_NUMBERS = (bool, int, float)


def outline_of(value: Any) -> Any:
    """A copy of the containers alone, since load_state_dict() may change those that it is given."""
    if isinstance(value, Mapping):
        return {key: outline_of(item) for key, item in value.items()}
    return [outline_of(item) for item in value] if isinstance(value, list | tuple) else value


def same_tensor(given: Tensor, found: Tensor) -> bool:
    """Whether `found` has the same values, if perhaps on another device or in a wider dtype."""
    given, found = local_of(given), local_of(found)
    if given is not found and has_parts(given) and has_parts(found):
        pairs = attributes_of_tensor(given), attributes_of_tensor(found)
        return type(given) is type(found) and not any(differences(*pairs))
    if given is found or type(found) not in (Tensor, nn.Parameter):
        return True
    if (
        has_parts(given)
        or found.is_meta
        or found.shape != given.shape
        or found.layout != given.layout
    ):
        return False
    return _core.same_bits(given, found.detach().to(given.device, given.dtype))


def _same_leaf(given: Any, found: Any) -> bool:
    if isinstance(given, Tensor) and isinstance(found, Tensor):
        return same_tensor(given, found)
    given, found = (
        x.item() if isinstance(x, Tensor) and x.numel() == 1 else x for x in (given, found)
    )
    if isinstance(given, _NUMBERS) and isinstance(found, _NUMBERS):
        return given == found or (given != given and found != found)
    if hasattr(given, "tobytes") and hasattr(found, "tobytes"):
        return bool(given.tobytes() == found.tobytes())
    if given is None or found is None or isinstance(given, str | bytes | set | frozenset):
        return type(given) is type(found) and bool(given == found)
    return True  # Another form of the same value cannot be told from another value.


def differences(given: Any, found: Any, path: str = "", before: Any = None) -> Iterator[str]:
    """The paths at which they differ. `before` is the state from before the load.

    A key that was there before and was not given is a leftover. A key that is new may stand for
    one that was given, as after a migration.
    """
    if given is found:
        return
    if isinstance(given, Mapping) and isinstance(found, Mapping):
        earlier = before if isinstance(before, Mapping) else {}
        added = [key for key in found if key not in given]
        for key, item in given.items():
            inside = f"{path}.{key}" if path else str(key)
            if key in found:
                yield from differences(item, found[key], inside, earlier.get(key))
            elif not added and not (isinstance(item, Mapping) and not item):
                yield inside
        if all(key in found for key in given):
            yield from (
                f"{path}.{key}".lstrip(".")
                for key in added
                if key in earlier and found[key] is earlier[key] and isinstance(found[key], Tensor)
            )
    elif isinstance(given, list | tuple) and isinstance(found, list | tuple):
        if len(given) != len(found):
            yield path
            return
        for i, pair in enumerate(zip(given, found, strict=True)):
            yield from differences(*pair, f"{path}[{i}]")
    elif not _same_leaf(given, found):
        yield path


def described(paths: Iterator[str] | list[str]) -> list[str]:
    """As an adapter's confirm() returns them."""
    return [f"{path or 'it'} reads back differently" for path in paths]
