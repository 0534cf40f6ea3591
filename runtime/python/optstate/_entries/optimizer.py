"""A torch.optim.Optimizer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _core
from .._results import refuse
from .._torch import has_scheduler, hooks_of, local_of, put_first_before_step
from .._values.classes import qualified_name
from .._values.subclasses import on_device
from .attributes import Attributes
from .optimizer_envelope import ORDER_KEY, PARTS_KEY, envelope_of, has_stock_state_dict
from .optimizer_inner import inner_optimizers, is_stock, nested_state, options_of, params_of
from .optimizer_names import KeptNames, Pairs, by_identity, names_of
from .optimizer_parts import Parts
from .optimizer_refill import Refill
from .optimizer_trial import OptimizerTrial
from .protocol import (
    Description,
    Entry,
    Evidence,
    Layout,
    MakeEntry,
    OptimizerPlan,
    Role,
    Saved,
    StateDict,
)
from .registry import Added, kind
from .schema import Kind, check_kind, core_kind
from .shards import (
    distributed_like,
    dtensors_among,
    mesh_of,
    refuse_loose_dtensors,
    require_same_layout,
    shard_of,
)
from .wrappers import layers_of
from .zero import Zero


@kind(turn=10)
def optimizer_maker(added: Added) -> MakeEntry | None:
    if not isinstance(added.target, Optimizer) or not hasattr(added.target, "param_groups"):
        return None
    check_kind(added.kind)
    names = KeptNames(added.target, added.named_parameters)
    return lambda: OptimizerEntry(
        added.target, names.pairs, added.kind, may_be_named=bool(added.name)
    )


@functools.cache
def _waiting_hook() -> Callable[..., None]:
    """It stays, and is cheap when idle."""

    def wait_for_overlapped_saves(*_: object) -> None:
        _core.finish_overlapped_copies()

    disable: Any = torch.compiler.disable
    hook: Callable[..., None] = disable(wait_for_overlapped_saves)
    return hook


class OptimizerEntry(Entry):
    """With `is_local`, the state at hand is this process's own part, and no ranks are needed."""

    def __init__(
        self,
        target: Optimizer,
        named: Pairs | None,
        kind: Kind = None,
        *,
        is_local: bool = False,
        may_be_named: bool = False,
    ) -> None:
        *self._wrappers, self.optimizer = layers_of(target)
        self._zero = Zero.around(target)
        self._named = named
        self._kind = kind
        self._is_local = is_local
        self._may_be_named = may_be_named
        self.is_scheduled = False
        self.runs_pre_hooks = True

    def glance(self) -> Description:
        params = list(params_of(self.optimizer))
        tensors = {str(i): local_of(p) for i, p in enumerate(params) if isinstance(p, Tensor)}
        dtensors = [] if self._is_local else dtensors_among(params)
        return Description(
            Role.optimizer, tensors, mesh=mesh_of(dtensors), is_partial=bool(dtensors)
        )

    def describe(self) -> Description:
        optimizer = self.optimizer
        if self._zero:
            self._zero.copy_options_inwards()
        listed = [group["params"] for group in optimizer.param_groups]
        self.params: list[Tensor]
        self.params, self.members = _core.number_objects(listed)
        # ZeRO copies all of a group's param_names into each rank's part of it.
        namer = self._zero.wrapper if self._zero else optimizer
        self.names = names_of(optimizer, self.params, self._named, namer, self._may_be_named)
        dtensors = dtensors_among(self.params)
        positions = _core.number_objects([self.params, dtensors])[1][1] if dtensors else []
        self._dtensors = dict(zip(positions, dtensors, strict=True))
        return self._description()

    def take_names(self, names: list[Sequence[str]]) -> Description:
        if not all(names):
            self._may_be_named = False
            return self.describe()  # It says which one has no name.
        self.names = names
        return self._description()

    def _description(self) -> Description:
        optimizer = self.optimizer
        local = [local_of(p) for p in self.params] if self._dtensors else self.params
        # optstate 0.1.0 saved a wrapper's name. A class may have saved before it had a schema.
        former = [qualified_name(wrapper) for wrapper in self._wrappers]
        own = core_kind(self._kind, optimizer)
        if isinstance(own, _core.Schema):
            former += {str(core_kind(None, optimizer))} - {own.kind}
        elif own in _core.schema_kinds():
            former.append(qualified_name(optimizer))
        self._settings = [key for key in _core.settings_of(own) if key in vars(optimizer)]
        layout = Layout(own, former, local, self.names, self.members)
        about = Description(Role.optimizer, layout=layout, identity=id(optimizer))
        about.is_driven = any(map(has_scheduler, (*self._wrappers, optimizer)))
        about.is_scheduled = self.is_scheduled
        if not self._is_local:
            about.shards = [
                shard_of((*self.names[i], "a parameter")[0], p) for i, p in self._dtensors.items()
            ]
            about.mesh = mesh_of(self._dtensors.values())
            about.is_partial = bool(about.shards or (self._zero and self._zero.is_partial))
        return about

    def capture(self) -> StateDict | tuple[list[StateDict], list[StateDict | None]]:
        optimizer = self.optimizer
        has_hooks = hooks_of(optimizer, "state_dict_pre") or hooks_of(optimizer, "state_dict_post")
        if is_stock(optimizer) and has_stock_state_dict(optimizer) and not has_hooks:
            states = self._states()
            # Its state_dict() would only number them.
            if not self._dtensors and len(states) - states.count(None) == len(optimizer.state):
                return self.options(), states
        return self.state_dict()

    def state_dict(self) -> StateDict:
        own = set(map(id, self.params))
        if any(isinstance(key, Tensor) and id(key) not in own for key in self.optimizer.state):
            refuse("unsupported", "state", "has a tensor that is in no group; delete its state")
        for i, param in self._dtensors.items():
            require_same_layout(self.names[i][0], param, self.optimizer.state.get(param, {}))
        parts = Parts(self.params, self.optimizer.param_groups, self.members)
        envelope = envelope_of(self.optimizer, parts, self.members)
        # A load would make plain tensors of their local parts.
        wide = [fields for key, fields in envelope["state"].items() if not isinstance(key, int)]
        if not self._is_local and self._dtensors:
            refuse_loose_dtensors(self.optimizer, [wide, {**envelope, "state": None}])
        envelope["state"] |= self._settings_now()
        if parts.is_positional:
            envelope[ORDER_KEY] = [names[0] for names in self.names]
        return self.with_names(envelope)

    def with_names(self, state_dict: StateDict) -> StateDict:
        groups = state_dict.get("param_groups")
        sizes = [len(group["params"]) for group in groups] if isinstance(groups, list) else None
        if sizes != [len(members) for members in self.members]:
            why = "differ between the optimizer and its state_dict()"
            refuse("unsupported", "param_groups", why)
        named = [
            {**group, "param_names": [self.names[i][0] for i in members]}
            for group, members in zip(state_dict["param_groups"], self.members, strict=True)
        ]
        return {**state_dict, "param_groups": named}

    def options(self) -> list[StateDict]:
        return list(map(options_of, self.optimizer.param_groups))

    def _states(self) -> list[StateDict | None]:
        state = self.optimizer.state
        return by_identity(list(state), list(state.values()), self.params, None)

    def _settings_now(self) -> StateDict:
        return {key: getattr(self.optimizer, key) for key in self._settings}

    def _wide(self) -> StateDict:
        state = self.optimizer.state
        return {
            key: value for key, value in state.items() if isinstance(key, str)
        } | self._settings_now()

    def _names_by_id(self) -> dict[int, str]:
        return {id(param): names[0] for param, names in zip(self.params, self.names, strict=True)}

    @functools.cached_property
    def _attributes(self) -> Attributes:
        pairs = () if is_stock(self.optimizer) else zip(self.names, self.params, strict=True)
        return Attributes(self.optimizer, {names[0]: param for names, param in pairs})

    def attributes(self) -> StateDict:
        return self._attributes.described()

    def hold_steady(self) -> Sequence[Tensor]:
        holders = [self.optimizer, *(inner.optimizer for inner in inner_optimizers(self.optimizer))]
        # It goes first, since another hook may change the state.
        waits = [put_first_before_step(holder, _waiting_hook()) for holder in holders]
        return list(map(local_of, self.params)) if all(waits) else ()

    def plan(self, saved: Saved) -> OptimizerPlan:
        optimizer = self.optimizer
        self._trial = OptimizerTrial(optimizer, self.params, self.members)
        self._old_settings = self._settings_now()
        edits = not self._trial.loads_itself and hooks_of(optimizer, "load_state_dict_pre")
        first = optimizer.param_groups[0] if optimizer.param_groups else {}
        return OptimizerPlan(
            self.options(),
            self._states(),
            self._wide(),
            [k for k in getattr(optimizer, "defaults", ()) if k in first and k != "differentiable"],
            self._trial.loads_itself,
            self._run_pre_hooks if edits and self.runs_pre_hooks else None,
        )

    def _run_pre_hooks(self, state_dict: StateDict) -> StateDict:
        with nested_state():
            for hook in hooks_of(self.optimizer, "load_state_dict_pre"):
                result = hook(self.optimizer, state_dict)
                state_dict = state_dict if result is None else result
        return state_dict

    def apply(self, state: Any, attributes: StateDict) -> None:
        options, states, wide = state
        extras = wide.pop("__envelope__", {})
        if None in states:
            is_split = PARTS_KEY in extras or inner_optimizers(self.optimizer)
            live = self.state_dict()["state"] if is_split else dict(enumerate(self._states()))
            states = [live.get(i) if fields is None else fields for i, fields in enumerate(states)]
        self._bring_to_params(states, self._trial)
        self._take_settings(wide)
        self._trial.apply(options, states, wide, extras)
        self._attributes.restore(attributes)
        # optstate's own files record each inner optimizer's class, and hold its state.
        for inner in () if attributes else self._trial.inner_without_state():
            path = inner.label(self._names_by_id())
            self.remarks.warnings.append(f"the file has no state for the optimizer in {path}")

    def _bring_to_params(self, states: list[Any], trial: OptimizerTrial | None = None) -> None:
        is_placed = is_stock(self.optimizer) and not (trial and trial.loads_itself)
        params = [] if is_placed else self.params
        devices = {i: p.device for i, p in enumerate(map(local_of, params)) if not p.is_cpu}
        old = trial.old_state_dict if trial else None
        refill = Refill(old, params) if devices and old is not None else None
        for i, device in devices.items():
            if refill and self.optimizer.state.get(params[i]):
                states[i] = refill.state_of(i, states[i], device)
            states[i] = on_device(states[i], device)
        for i, param in self._dtensors.items():
            if states[i]:
                states[i] = distributed_like(param, states[i], self.optimizer.state.get(param))

    def _take_settings(self, wide: StateDict) -> None:
        vars(self.optimizer).update({key: wide.pop(key) for key in self._settings if key in wide})

    def confirm(self) -> Evidence | None:
        return self._trial.evidence(self.names)

    def undo(self) -> None:
        self._attributes.undo()
        self._take_settings(dict(self._old_settings))
        self._trial.undo()

    def finish(self) -> None:
        if self._zero:
            self._zero.copy_options_outwards(self._zero.is_partial and not self._is_local)
        if not self._trial.loads_itself:
            for hook in hooks_of(self.optimizer, "load_state_dict_post"):
                hook(self.optimizer)
