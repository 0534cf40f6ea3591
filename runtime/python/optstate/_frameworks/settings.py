"""What the user has changed since the save, and which value wins."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch.optim import Optimizer

from .._entries.optimizer_inner import options_of
from .._entries.wrappers import unwrapped
from .._results import warn

Settings = dict[str, str]
"""Text for each name. It is for numbers, flags and the names of choices, which are no secrets."""

_SCHEDULERS_PROGRESS = ("last_epoch", "base_lrs", "best", "num_bad_epochs", "cooldown_counter")


def _is_number(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_number, value))
    return isinstance(value, int | float)


def numbers_among(items: Mapping[str, Any], prefix: str = "") -> Settings:
    return {f"{prefix}{name}": repr(item) for name, item in items.items() if _is_number(item)}


def options_now(optimizer: Optimizer) -> Settings:
    """A load replaces them."""
    found: Settings = {}
    for i, group in enumerate(optimizer.param_groups):
        options = options_of(group)
        options["lr"] = options.pop("initial_lr", options.get("lr"))
        for cycled in ("betas", "momentum") if "max_momentum" in options else ():
            options.pop(cycled, None)
        found |= numbers_among(options, f"param_groups[{i}].")
    return found


def schedule_now(scheduler: object) -> Settings:
    """A load replaces it."""
    attributes = getattr(unwrapped(scheduler), "__dict__", {})
    names = (x for x in attributes if not x.startswith("_") and x not in _SCHEDULERS_PROGRESS)
    return numbers_among({name: attributes[name] for name in names})


def _parts_of_function(function: Any) -> Iterator[tuple[str, object]]:
    if isinstance(function, partial):
        yield from function.keywords.items()
        function = function.func
    cells = getattr(function, "__closure__", None) or ()
    for name, cell in zip(function.__code__.co_freevars if cells else (), cells, strict=True):
        yield name, cell.cell_contents


def schedule_code(scheduler: object) -> Settings:
    """What no state_dict() holds: its class, and the functions of a LambdaLR."""
    scheduler = unwrapped(scheduler)
    found = {"class": type(scheduler).__name__}
    for function in getattr(scheduler, "lr_lambdas", ())[:1]:
        inner = getattr(function, "func", function)
        found["function"] = getattr(inner, "__name__", type(inner).__name__)
        found |= numbers_among(dict(_parts_of_function(function)))
    return found


def warn_of_changes(where: str, saved: Settings, live: Settings, winner: str) -> None:
    changes = [
        f"{name} was {saved[name]} and is now {text}"
        for name, text in live.items()
        if saved.get(name, text) != text
    ]
    if changes:
        more = f", and {len(changes) - 6} more" if len(changes) > 6 else ""
        warn(f"{where}: {'; '.join(changes[:6])}{more}; {winner}")
