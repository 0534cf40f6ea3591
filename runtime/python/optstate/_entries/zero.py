"""A ZeroRedundancyOptimizer, each of whose ranks holds a part of the state.

A scheduler writes to the wrapper's groups, and the wrapper copies them inwards at each step.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._results import refuse
from .optimizer_inner import options_of, params_of
from .protocol import StateDict
from .wrappers import layers_of

_Named = Sequence[tuple[str, Tensor]]


class Zero:
    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self.is_partial: bool = wrapper.world_size > 1

    @staticmethod
    def around(optimizer: object) -> "Zero | None":
        wrappers = layers_of(optimizer)[:-1]
        return next((Zero(w) for w in wrappers if hasattr(w, "consolidate_state_dict")), None)

    def copy_options_inwards(self) -> None:
        for outer, local in zip(
            self.wrapper.param_groups, self.wrapper.optim.param_groups, strict=True
        ):
            local.update(options_of(outer))

    def copy_options_outwards(self, is_collective: bool) -> None:
        """A rank that holds none of a group's parameters takes its options from one that does."""
        own = [options_of(g) if g["params"] else None for g in self.wrapper.optim.param_groups]
        gathered: list[Any] = [own] * self.wrapper.world_size
        if is_collective:
            dist.all_gather_object(gathered, own, self.wrapper.process_group)
        for outer, *choices in zip(self.wrapper.param_groups, own, *gathered, strict=True):
            outer.update(next((options for options in choices if options is not None), {}))

    # The frameworks save the state whole.

    def with_names(self, whole: Mapping[str, Any], named: _Named) -> StateDict:
        names = {id(param): name for name, param in reversed(named)}
        groups = [
            {**saved, "param_names": [names[id(param)] for param in live["params"]]}
            for saved, live in zip(whole["param_groups"], self.wrapper.param_groups, strict=True)
        ]
        return {**whole, "param_groups": groups}

    def local_part(self, whole: Mapping[str, Any], named: _Named, where: str) -> StateDict:
        """Without what belongs to other ranks."""
        saved, live = (
            [len(group["params"]) for group in groups]
            for groups in (whole["param_groups"], self.wrapper.param_groups)
        )
        if saved != live:
            refuse("wrong_optimizer", where, f"has groups of {saved} parameters, expected {live}")
        if "param_names" not in whole["param_groups"][0]:
            whole = self.with_names(whole, named)
        others = set(map(id, params_of(self.wrapper))) - set(map(id, params_of(self.wrapper.optim)))
        elsewhere = {name for name, param in named if id(param) in others}
        groups = []
        for group in whole["param_groups"]:
            pairs = zip(group["params"], group["param_names"], strict=True)
            kept = {number: name for number, name in pairs if name not in elsewhere}
            groups.append({**group, "params": list(kept), "param_names": list(kept.values())})
        numbers = {number for group in groups for number in group["params"]}
        state = {number: fields for number, fields in whole["state"].items() if number in numbers}
        return {**whole, "state": state, "param_groups": groups}

    def restore_empty_groups(self, part: Mapping[str, Any]) -> None:
        """This rank holds none of their parameters, but its scheduler reads their options."""
        for saved, live in zip(part["param_groups"], self.wrapper.param_groups, strict=True):
            if not saved["params"]:
                live.update(options_of(saved))
