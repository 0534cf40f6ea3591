"""Tells the engine which gradients a step has used, and how a DTensor's gradient is laid out."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .. import _core
from .._torch import after_every_step, is_dtensor, local_of


def _mark_used_gradients(optimizer: Optimizer, *_: object) -> None:
    _core.mark_used_gradients(getattr(optimizer, "param_groups", ()))


# For all optimizers, since a Checkpoint may be made only after the step.
after_every_step(_mark_used_gradients)


def local_gradient(gradient: Any, param: Any) -> Tensor | None:
    is_alike = is_dtensor(gradient) and gradient.placements == param.placements
    return local_of(gradient) if is_alike else None
