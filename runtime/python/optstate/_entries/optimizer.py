"""A torch.optim.Optimizer as the runtime sees it, for the length of one save or load."""

from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _core
from .._api.schema import Kind, Schema
from .._results import refuse
from .._values.dtensor import distributed_like, dtensors_among, local_of, require_same_layout
from .._values.subclasses import on_device
from .attributes import ATTRIBUTES_KEY, attributes_of, left_behind, require_same_classes
from .compare import described
from .optimizer_envelope import ORDER_KEY, PARTS_KEY, envelope_of, has_stock_state_dict
from .optimizer_names import HOW_TO_NAME, names_by_id
from .optimizer_overlap import add_waiting_hook
from .optimizer_parts import Parts
from .optimizer_trial import OptimizerTrial
from .protocol import Adapter
from .wrappers import (
    copy_options_inwards,
    copy_options_outwards,
    inner_optimizers,
    is_stock,
    layers_of,
    nested_state,
    options_of,
    qualified_name,
    zero_around,
)


def own_kind(optimizer: Optimizer) -> str:
    kinds = _core.schema_kinds()
    cls = type(optimizer)
    is_known = cls is getattr(torch.optim, cls.__name__, None) and cls.__name__.lower() in kinds
    return cls.__name__.lower() if is_known else qualified_name(optimizer)


class OptimizerAdapter(Adapter):
    role = "optimizer"

    def __init__(
        self, optimizer: Optimizer, named: list[tuple[str, Tensor]] | None, kind: Kind
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected a torch.optim.Optimizer, got {type(optimizer).__name__}")
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"{type(optimizer).__name__} has no param_groups; use a Checkpoint")
        super().__init__()
        *wrappers, optimizer = layers_of(optimizer)
        self.optimizer = optimizer
        self.wrapper_kinds = {qualified_name(wrapper).encode() for wrapper in wrappers}
        """Under which optstate 0.1.0 saved it."""
        self.zero = next((w for w in wrappers if hasattr(w, "consolidate_state_dict")), None)
        self.needs_ranks = self.zero is not None and self.zero.world_size > 1
        self.zero = self.zero or zero_around(optimizer)
        if self.zero is not None:
            copy_options_inwards(self.zero)
        self.kind = kind.kind if isinstance(kind, Schema) else kind or own_kind(optimizer)
        self.schema = kind._core if isinstance(kind, Schema) else None
        if self.schema is not None:  # It may have been saved before it had a schema.
            self.wrapper_kinds |= {own_kind(optimizer).encode()} - {self.kind.encode()}
        self.has_scheduler = False
        self.loads_itself = (
            getattr(optimizer.load_state_dict, "__func__", None) is not Optimizer.load_state_dict
        )
        self.has_pre_hooks = not self.loads_itself and bool(
            optimizer._optimizer_load_state_dict_pre_hooks
        )
        # ZeRO copies all of a group's param_names into each rank's part of it.
        names = names_by_id(self.zero or optimizer, named)
        listed = [group["params"] for group in optimizer.param_groups]
        by_id = dict(zip(map(id, chain(*listed)), chain(*listed), strict=True))
        self.params: list[Tensor] = list(by_id.values())
        positions = dict(zip(by_id, range(len(by_id)), strict=True))
        self.members = [list(map(positions.__getitem__, map(id, params))) for params in listed]
        if not by_id.keys() <= names.keys():
            number, i, param = next(
                (number, i, param)
                for number, params in enumerate(listed)
                for i, param in enumerate(params)
                if id(param) not in names
            )
            where = f"param_groups[{number}].params[{i}]"
            why = HOW_TO_NAME if named is None else "none was given"
            refuse("missing", where, f"has no name (shape {list(param.shape)}); {why}")
        self.names = list(map(names.__getitem__, by_id))
        self.dtensors = {id(p): (names[id(p)][0], p) for p in dtensors_among(self.params)}
        self.local_params = [local_of(p) for p in self.params] if self.dtensors else self.params
        self._trial: OptimizerTrial | None = None
        self._attributes: dict[str, str] | None = None

    def make_step_wait(self) -> bool:
        inner = inner_optimizers(self.optimizer).values()
        return all([add_waiting_hook(each) for each in (self.optimizer, *inner)])

    def _names_by_id(self) -> dict[int, str]:
        return {id(param): names[0] for param, names in zip(self.params, self.names, strict=True)}

    def with_names(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        groups = state_dict.get("param_groups")
        if not isinstance(groups, list) or [len(g["params"]) for g in groups] != [
            len(m) for m in self.members
        ]:
            refuse(
                "unsupported", "param_groups", "differ between the optimizer and its state_dict()"
            )
        named = [
            {**group, "param_names": [self.names[i][0] for i in members]}
            for group, members in zip(groups, self.members, strict=True)
        ]
        return {**state_dict, "param_groups": named}

    def plain_state(self) -> tuple[list[dict[str, Any]], list[Any]] | None:
        """The options and each parameter's state, if state_dict() would only number them."""
        optimizer = self.optimizer
        if (
            self.dtensors
            or not is_stock(optimizer)
            or not has_stock_state_dict(optimizer)
            or optimizer._optimizer_state_dict_pre_hooks
            or optimizer._optimizer_state_dict_post_hooks
        ):
            return None
        states = self._states()
        return (
            (self._options(), states)
            if len(states) - states.count(None) == len(optimizer.state)
            else None
        )

    def _options(self) -> list[dict[str, Any]]:
        return list(map(options_of, self.optimizer.param_groups))

    def _states(self) -> list[Any]:
        # By id, since a tensor's hash is a Python function.
        state = self.optimizer.state
        by_id = dict(zip(map(id, state), state.values(), strict=True))
        return list(map(by_id.get, map(id, self.params)))

    def state_dict(self) -> dict[str, Any]:
        own = {id(param) for param in self.params}
        if any(isinstance(key, Tensor) and id(key) not in own for key in self.optimizer.state):
            refuse("unsupported", "state", "has a tensor that is in no group; delete its state")
        for name, param in self.dtensors.values():
            require_same_layout(name, param, self.optimizer.state.get(param, {}))
        parts = Parts(self.params, self.optimizer.param_groups, self.members)
        envelope = envelope_of(self.optimizer, parts, self.members)
        if parts.is_positional and not self.is_collective:
            envelope[ORDER_KEY] = [names[0] for names in self.names]
        attributes = attributes_of(self.optimizer, self._names_by_id())
        if (
            self.is_collective
        ):  # Whatever differs between ranks would tie the checkpoint to their number.
            attributes = {
                k: v
                for k, v in attributes.items()
                if "rank" not in k
                and "world" not in k
                and v[:1].isalnum()
                and len(v) != 16
                and not v.startswith("tensor")
            }
        if attributes:
            envelope[ATTRIBUTES_KEY] = attributes
        return self.with_names(envelope)

    def current(self) -> tuple[list[dict[str, Any]], list[Any], dict[Any, Any]]:
        """The options, each parameter's state or None, and the optimizer-wide state."""
        state = cast(dict[Any, Any], self.optimizer.state)
        wide = {key: value for key, value in state.items() if isinstance(key, str)}
        return self._options(), self._states(), wide

    def required_options(self) -> list[str]:
        return [
            key
            for key in self.optimizer.defaults
            if key in self.optimizer.param_groups[0] and key != "differentiable"
        ]

    def run_pre_hooks(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        with nested_state():
            for hook in self.optimizer._optimizer_load_state_dict_pre_hooks.values():
                result = hook(self.optimizer, state_dict)
                state_dict = state_dict if result is None else result
        return state_dict

    def run_post_hooks(self) -> None:
        if self.zero is not None:
            copy_options_outwards(self.zero, self.is_collective)
        if not self.loads_itself:
            for hook in self.optimizer._optimizer_load_state_dict_post_hooks.values():
                hook(self.optimizer)
        if self._attributes is not None:
            self.warnings += left_behind(self._attributes, self.optimizer, self._names_by_id())
        elif self._trial is not None:
            self.warnings += [
                f"the file has no state for the optimizer in {path}"
                for path in self._trial.inner_without_state()
            ]

    def apply(self, options: list[dict[str, Any]], states: list[Any], wide: dict[Any, Any]) -> None:
        """A state of None stays as it is."""
        extras = wide.pop("__envelope__", {})
        self._attributes = extras.pop(ATTRIBUTES_KEY, None)
        require_same_classes(self._attributes or {}, self.optimizer)
        order = [names[0] for names in self.names]
        if (saved_order := extras.pop(ORDER_KEY, order)) != order and set(saved_order) == set(
            order
        ):
            raise ValueError(
                "some of it is kept by position, so the parameters must be in the saved order"
            )
        if None in states:
            is_split = PARTS_KEY in extras or inner_optimizers(self.optimizer)
            live = self.state_dict()["state"] if is_split else dict(enumerate(self._states()))
            states = [live.get(i) if fields is None else fields for i, fields in enumerate(states)]
        for i, param in enumerate(() if is_stock(self.optimizer) else self.local_params):
            if not param.is_cpu:
                states[i] = on_device(states[i], param.device)
        for i, param in enumerate(self.params if self.dtensors else ()):
            if id(param) in self.dtensors and states[i]:
                states[i] = distributed_like(param, states[i], self.optimizer.state.get(param))
        self._trial = OptimizerTrial(self.optimizer, self.params, self.members, self.loads_itself)
        self._trial.apply(options, states, wide, extras)

    def confirm(self) -> list[str]:
        assert self._trial is not None
        found = described(self._trial.confirm([names[0] for names in self.names]))
        hooks = (
            self.optimizer._optimizer_load_state_dict_pre_hooks
            or self.optimizer._optimizer_load_state_dict_post_hooks
            if found and self.loads_itself
            else None
        )
        return self.excused_by_hooks(found) if hooks else found

    def undo(self) -> None:
        if self._trial is not None:
            self._trial.undo()
