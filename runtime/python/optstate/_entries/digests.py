"""A text for any value, which changes whenever the value does."""

import hashlib
import itertools
import logging
import random
from collections import deque
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _core
from .._torch import local_of

_DEEPEST = 6


def _text(value: Any, names: Mapping[int, str], depth: int) -> str:
    """The same in every process for the same contents."""
    if type(value) is int and value in names:
        return names[value]
    if value is None or isinstance(
        value, bool | int | float | complex | str | bytes | Enum | torch.dtype | itertools.count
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
    if depth > _DEEPEST or callable(value) or isinstance(value, Optimizer | logging.Logger):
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


def digest_of(value: object, names: Mapping[int, str]) -> str:
    """Short values stay readable. `names` gives parameters by id."""
    text = _text(value, names, 0)
    return (
        text if len(text) <= 40 else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    )
