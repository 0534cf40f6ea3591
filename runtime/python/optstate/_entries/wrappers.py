"""Finding the optimizer that trains, inside the wrappers that frameworks put around it."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

MEMBER_KEYS = ("params", "param_names")

# These keep no state of their own. By class name, so that none of their packages is imported.
_INNER_ATTRIBUTE = {
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
    "LightningOptimizer": "_optimizer",
    "_FabricOptimizer": "_optimizer",
    "ZeroRedundancyOptimizer": "optim",
}

wants_nested_state = ContextVar("wants_nested_state", default=False)
"""Set while optstate itself runs an optimizer's hooks, so that its flat-key hooks do nothing."""


@contextmanager
def nested_state() -> Iterator[None]:
    token = wants_nested_state.set(True)
    try:
        yield
    finally:
        wants_nested_state.reset(token)


def qualified_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def is_stock(optimizer: object) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in MEMBER_KEYS}


def layers_of(entry: Any) -> list[Any]:
    """The entry, then what each known wrapper holds, down to the object that does the work."""
    layers = [entry]
    while True:
        classes = type(layers[-1]).__mro__
        known = next((cls for cls in classes if cls.__name__ in _INNER_ATTRIBUTE), None)
        inner = known and getattr(layers[-1], _INNER_ATTRIBUTE[known.__name__], None)
        # A subclass with a state_dict() of its own may save more than it forwards.
        if inner is None or any(
            "state_dict" in vars(cls) for cls in classes[: classes.index(known)]
        ):
            return layers
        layers.append(inner)


def inner_optimizers(holder: Any) -> dict[str, Optimizer]:
    """Those that it holds as attributes, at any depth, by their dotted paths."""
    found: dict[str, Optimizer] = {}
    pending = [("", holder)]
    while pending:
        prefix, outer = pending.pop(0)
        for name, value in getattr(outer, "__dict__", {}).items():
            if isinstance(value, dict) and value is not getattr(outer, "state", None):
                items = [
                    (f"{name}[{key}]", item)
                    for key, item in value.items()
                    if isinstance(item, Optimizer)
                ]
            elif isinstance(value, list | tuple):
                items = [
                    (f"{name}[{i}]", item)
                    for i, item in enumerate(value)
                    if isinstance(item, Optimizer)
                ]
            else:
                items = [(name, value)] if isinstance(value, Optimizer) else []
            for path, item in items:
                if not any(item is known for known in (holder, *found.values())):
                    found[prefix + path] = item
                    pending.append((f"{prefix}{path}.", item))
    return found


def zero_around(optimizer: Optimizer) -> Any:
    """The ZeroRedundancyOptimizer whose local part this is, or None.

    A scheduler writes to the wrapper's groups, and the wrapper copies them inwards at each step.
    """
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if module is None or not dist.is_initialized():
        return None
    cls = module.ZeroRedundancyOptimizer
    wrappers = (held for held in gc.get_objects() if cls in type(held).__mro__)
    return next((zero for zero in wrappers if getattr(zero, "optim", None) is optimizer), None)


def copy_options_inwards(zero: Any) -> None:
    for outer, local in zip(zero.param_groups, zero.optim.param_groups, strict=True):
        local.update(options_of(outer))


def copy_options_outwards(zero: Any, is_collective: bool) -> None:
    """A rank that holds none of a group's parameters takes its options from one that does."""
    own = [options_of(group) if group["params"] else None for group in zero.optim.param_groups]
    gathered: list[Any] = [own] * zero.world_size
    if is_collective:
        dist.all_gather_object(gathered, own, zero.process_group)
    for outer, *choices in zip(zero.param_groups, own, *gathered, strict=True):
        outer.update(next((options for options in choices if options is not None), {}))
