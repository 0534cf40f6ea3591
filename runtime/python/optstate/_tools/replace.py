"""Swapping a parameter for a new tensor, and carrying its state along."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _core
from .._entries.optimizer_envelope import ids_within
from .._entries.optimizer_inner import inner_optimizers, options_of
from .._entries.optimizer_names import follow_replacement, known_name
from .._entries.schema import Kind, check_kind, core_kind
from .._entries.wrappers import unwrapped
from .._entries.zero import Zero
from .._results import refuse
from .._torch import is_dtensor


def _require_no_other_hold(optimizer: Optimizer, old: Tensor, name: str) -> None:
    for inner in inner_optimizers(optimizer):
        refuse("unsupported", name, f"is also trained by the optimizer in {inner.path}")
    for key, value in vars(optimizer).items():
        held = [*value] if isinstance(value, dict) else []
        if key not in ("state", "param_groups") and id(old) in ids_within([value, held]):
            refuse("unsupported", name, f"is also held by the optimizer's attribute {key}")


def replace(
    optimizer: Optimizer,
    old: Tensor,
    new: Tensor,
    sources: Tensor | Sequence[int],
    dim: int = 0,
    *,
    kind: Kind = None,
) -> None:
    """Puts `new` in the place of `old`, with its name, group and position.

    Along `dim`, row i of `new` takes the state of row `sources[i]` of `old`, and -1 gives it fresh
    state. Raises Error, and changes nothing, if a state field cannot be rearranged in that way.
    `kind` is as in save(). You must put `new` into the model yourself.
    """
    check_kind(kind)
    if is_dtensor(old) or Zero.around(optimizer):
        refuse("unsupported", "old", "is sharded, and only a whole parameter can be replaced")
    optimizer = unwrapped(optimizer)
    places = [(g, i) for g in optimizer.param_groups for i, p in enumerate(g["params"]) if p is old]
    if not places:
        refuse("missing", "old", "is not among the optimizer's parameters")
    group, position = places[0]
    name = group["param_names"][position] if "param_names" in group else known_name(optimizer, old)
    if new is not old and any(p is new for g in optimizer.param_groups for p in g["params"]):
        refuse("usage", name, "its replacement is already among the optimizer's parameters")
    _require_no_other_hold(optimizer, old, name)

    states = cast(dict[Any, Any], optimizer.state)
    wide = {key: value for key, value in states.items() if isinstance(key, str)}
    state = _core.gathered_state(
        states.get(old, {}),
        core_kind(kind, optimizer),
        options_of(group),
        wide,
        name,
        old,
        new,
        torch.as_tensor(sources),
        dim,
    )
    states.pop(old, None)
    if state:
        states[new] = state
    for group, position in places:
        group["params"][position] = new
    follow_replacement(optimizer, old, new)
