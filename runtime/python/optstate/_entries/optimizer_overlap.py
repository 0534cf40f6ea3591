"""Making an optimizer's step wait for a save with overlap=True."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _core


@functools.cache
def _hook() -> Callable[..., None]:
    def wait_for_overlapped_saves(*_: object) -> None:
        _core.finish_overlapped_copies()

    disable: Any = torch.compiler.disable
    hook: Callable[..., None] = disable(wait_for_overlapped_saves)
    return hook


def add_waiting_hook(optimizer: Optimizer) -> bool:
    """False for a class whose step runs no hooks. The hook stays, and is cheap when idle."""
    hooks: Any = getattr(optimizer, "_optimizer_step_pre_hooks", None)
    if hooks is None or not getattr(type(optimizer).step, "hooked", False):
        return False
    if _hook() not in hooks.values():
        # It goes first, since another hook may change the state.
        hooks.move_to_end(optimizer.register_step_pre_hook(_hook()).id, last=False)
    return True
