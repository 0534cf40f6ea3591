"""What the files for optimizers share: their groups, and the optimizers that one holds."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

MEMBER_KEYS = ("params", "param_names")

wants_nested_state = ContextVar("wants_nested_state", default=False)
"""Set while optstate itself runs an optimizer's hooks, so that its flat-key hooks do nothing."""


@contextmanager
def nested_state() -> Iterator[None]:
    token = wants_nested_state.set(True)
    try:
        yield
    finally:
        wants_nested_state.reset(token)


def is_stock(optimizer: object) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in MEMBER_KEYS}


def params_of(optimizer: object) -> Iterator[Tensor]:
    return (p for group in getattr(optimizer, "param_groups", ()) for p in group["params"])


class Inner(NamedTuple):
    optimizer: Optimizer
    path: str
    """Of attributes and keys. A key that is a parameter of the outermost is left out, as in a[]."""
    param: Tensor | None
    """That parameter."""

    def label(self, names: Mapping[int, str]) -> str:
        return self.path.replace("[]", f"[{names.get(id(self.param), '')}]")


def _held_in(name: str, value: object, own: Mapping[int, Tensor]) -> Iterator[Inner]:
    if isinstance(value, Optimizer):
        yield Inner(value, name, None)
    pairs = value.items() if isinstance(value, dict) else ()
    for i, (key, item) in enumerate(enumerate(value) if isinstance(value, list | tuple) else pairs):
        if not isinstance(item, Optimizer):
            continue
        address = key if type(key) is int else id(key)
        # How a tensor or an address prints is no name, since it changes.
        if address in own:
            yield Inner(item, f"{name}[]", own[address])
        elif isinstance(key, Tensor) or address in map(id, params_of(item)):
            yield Inner(item, f"{name}[#{i}]", None)
        else:
            yield Inner(item, f"{name}[{key}]", None)


def inner_optimizers(holder: object) -> list[Inner]:
    """Those that it holds as attributes, at any depth."""
    if is_stock(holder):
        return []
    own = {id(param): param for param in params_of(holder)}
    found = [Inner(holder, "", None)]  # type: ignore[arg-type]
    seen = {id(holder)}
    for outer in found:
        for name, value in getattr(outer.optimizer, "__dict__", {}).items():
            is_state = value is getattr(outer.optimizer, "state", None)
            for inner in (
                () if is_state else _held_in(f"{outer.path}.{name}".lstrip("."), value, own)
            ):
                if id(inner.optimizer) not in seen:
                    seen.add(id(inner.optimizer))
                    found.append(
                        inner if outer.param is None else inner._replace(param=outer.param)
                    )
    return found[1:]
