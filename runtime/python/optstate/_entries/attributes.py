"""State that an optimizer keeps in plain attributes, where state_dict() does not look.

A save records a digest of each. A load cannot know which are settings and which are progress, so
it restores none, and warns about those that differ.
"""

import hashlib
import random
import re
from collections import deque
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _core
from .._values.dtensor import local_of
from .wrappers import inner_optimizers, is_stock, qualified_name

ATTRIBUTES_KEY = "optstate_attributes"

# Those of every Optimizer, and those that schedulers, scalers and the profiler add.
_NOT_STATE = {
    "state",
    "param_groups",
    "defaults",
    "_step_count",
    "_opt_called",
    "found_inf",
    "grad_scale",
    "_zero_grad_profile_name",
    "_warned_capturable_if_run_uncaptured",
}
# Flags for one-time set-up and warnings, which a fresh optimizer must not inherit.
_NOT_STATE_IN = {"bitsandbytes": {"initialized", "_cpu_paged_warned"}}
_DEEPEST = 6
_CHECKSUM = re.compile(r"[0-9a-f]{16}|.*tensor -?\d+.*")


def _text(value: Any, names: Mapping[int, str], depth: int) -> str:
    """The same in every process for the same contents."""
    if type(value) is int and value in names:
        return names[value]
    if value is None or isinstance(
        value, bool | int | float | complex | str | bytes | Enum | torch.dtype
    ):
        return repr(value)
    if isinstance(value, Tensor):
        if id(value) in names or isinstance(value, nn.Parameter):
            return "parameter"
        plain = local_of(value)
        is_plain = type(plain) is Tensor and not plain.is_meta and not plain.is_quantized
        return (
            f"tensor {_core.fingerprint(plain)}"
            if is_plain and plain.layout == torch.strided
            else "tensor"
        )
    if isinstance(value, torch.Generator):
        return _text(value.get_state(), names, depth)
    if isinstance(value, random.Random):
        return repr(value.getstate())
    if hasattr(value, "tobytes") and not isinstance(value, type):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if hasattr(value, "bit_generator"):
        return repr(value.bit_generator.state)
    if depth > _DEEPEST or callable(value) or isinstance(value, Optimizer):
        return "..."
    if isinstance(value, Mapping):
        items = (
            f"{_text(k, names, depth + 1)}: {_text(v, names, depth + 1)}"
            for k, v in value.items()
            if k != "params"
        )
        return "{" + ", ".join(sorted(items)) + "}"
    if isinstance(value, list | tuple | deque | set | frozenset):
        parts = [_text(item, names, depth + 1) for item in value]
        return "[" + ", ".join(sorted(parts) if isinstance(value, set | frozenset) else parts) + "]"
    is_module = type(value).__name__ == "module"
    return "..." if is_module else _text(getattr(value, "__dict__", {}), names, depth + 3)


def digest_of(value: Any, names: Mapping[int, str]) -> str:
    """Short values stay readable. `names` gives parameters by id."""
    text = _text(value, names, 0)
    return (
        text if len(text) <= 40 else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    )


def attributes_of(optimizer: Any, names: Mapping[int, str]) -> dict[str, str]:
    """Also those of the optimizers inside it. torch.optim's classes keep no state in attributes."""
    record = {}
    for path, holder in {"": optimizer, **inner_optimizers(optimizer)}.items():
        if path:
            record[f"{path}.__class__"] = qualified_name(holder)
        ignored = _NOT_STATE | _NOT_STATE_IN.get(qualified_name(holder).partition(".")[0], set())
        for name, value in {} if is_stock(holder) else getattr(holder, "__dict__", {}).items():
            if (
                name not in ignored
                and not name.startswith("_optimizer_")
                and not callable(value)
                and not isinstance(value, Optimizer)
            ):
                record[f"{path}.{name}".lstrip(".")] = digest_of(value, names)
    return record


def require_same_classes(saved: Mapping[str, str], optimizer: Any) -> None:
    for path, inner in inner_optimizers(optimizer).items():
        if (kind := saved.get(f"{path}.__class__", qualified_name(inner))) != qualified_name(inner):
            raise TypeError(f"{path} was saved as {kind}, and is {qualified_name(inner)}")


def not_restored(saved: Mapping[str, str], live: Mapping[str, str], why: str) -> list[str]:
    """A warning for each attribute whose digest differs from what it was at the save."""
    warnings = []
    for name, before in saved.items():
        now = live.get(name, "absent")
        if now == before:
            continue
        is_readable = not any(map(_CHECKSUM.fullmatch, (before, now)))
        change = f"it was {before} and is {now}" if is_readable else "it differs from the saved one"
        warnings.append(f"the attribute {name} {why}, so it was not restored: {change}")
    return warnings


def left_behind(saved: Mapping[str, str], optimizer: Any, names: Mapping[int, str]) -> list[str]:
    live = attributes_of(optimizer, names) if saved else {}
    return not_restored(saved, live, "is outside state_dict()")
