"""A ZeroRedundancyOptimizer, whose state the frameworks save whole. Each rank holds a part."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._entries.wrappers import options_of
from .._results import refuse

_Named = Sequence[tuple[str, Tensor]]


def with_names(whole: Mapping[str, Any], zero: Any, named: _Named) -> dict[str, Any]:
    names = {id(param): name for name, param in reversed(named)}
    groups = [
        {**saved, "param_names": [names[id(param)] for param in live["params"]]}
        for saved, live in zip(whole["param_groups"], zero.param_groups, strict=True)
    ]
    return {**whole, "param_groups": groups}


def local_part(whole: Mapping[str, Any], zero: Any, named: _Named, where: str) -> dict[str, Any]:
    """Without what belongs to other ranks."""
    saved, live = (
        [len(group["params"]) for group in groups]
        for groups in (whole["param_groups"], zero.param_groups)
    )
    if saved != live:
        refuse("wrong_optimizer", where, f"has groups of {saved} parameters, expected {live}")
    if "param_names" not in whole["param_groups"][0]:
        whole = with_names(whole, zero, named)
    everyone, own = (
        {id(param) for group in holder.param_groups for param in group["params"]}
        for holder in (zero, zero.optim)
    )
    elsewhere = {name for name, param in named if id(param) in everyone and id(param) not in own}
    groups = []
    for group in whole["param_groups"]:
        pairs = zip(group["params"], group["param_names"], strict=True)
        kept = {number: name for number, name in pairs if name not in elsewhere}
        groups.append({**group, "params": list(kept), "param_names": list(kept.values())})
    numbers = {number for group in groups for number in group["params"]}
    state = {number: fields for number, fields in whole["state"].items() if number in numbers}
    return {**whole, "state": state, "param_groups": groups}


def restore_empty_groups(part: Mapping[str, Any], zero: Any) -> None:
    """This rank holds none of their parameters, but its scheduler reads their options."""
    for saved, live in zip(part["param_groups"], zero.param_groups, strict=True):
        if not saved["params"]:
            live.update(options_of(saved))
