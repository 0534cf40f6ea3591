"""Any object with state_dict() and load_state_dict()."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from .._torch import local_of, storage_of
from .._values.classes import values_within
from .._values.subclasses import snapshot
from .attributes import Attributes
from .global_generators import generators_kept
from .holdings import changes_in, has_taken, held_by
from .lazy_loaders import (
    is_torchdata_loader,
    loaders_in,
    only_read,
    pending_state_of,
    remember,
    settle,
)
from .loader_generators import draws_of, restore_draws
from .module_unsaved import EMPTY_STATE, shows_state
from .optimizer_inner import inner_optimizers, params_of
from .protocol import Description, Entry, Evidence, MakeEntry, Saved, StateDict, StatePlan
from .registry import Added, kind
from .shards import dtensors_among, dtensors_within, may_have_dtensors, mesh_of, with_shards_of
from .trained import describe_training, model_tensors_in, tensors_held_by
from .unstepped import Unstepped


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def steps_like_an_optimizer(value: object) -> bool:
    return hasattr(value, "zero_grad") and hasattr(value, "step")


@kind(turn=30)
def _accept(added: Added) -> MakeEntry | None:
    if not is_stateful(added.target):
        return None
    cls = SteppingEntry if steps_like_an_optimizer(added.target) else StatefulEntry
    return lambda: cls(added.target)


def outline_of(value: Any) -> Any:
    """A copy of the containers alone, since load_state_dict() may change those that it is given."""
    if isinstance(value, dict):
        value = copy.copy(value)
        dict.update(value, {key: outline_of(item) for key, item in value.items()})
    return [outline_of(item) for item in value] if type(value) in (list, tuple) else value


class StatefulEntry(Entry):
    def __init__(self, target: Any) -> None:
        self.target = target
        self._described: Any = None
        self._saved_attributes: StateDict = {}

    def read(self) -> Any:
        return self.target.state_dict()

    def write(self, state: Any) -> None:
        self.target.load_state_dict(state)

    @cached_property
    def _unstepped(self) -> Unstepped:
        return Unstepped(self.target)

    def _read_now(self) -> Any:
        with only_read(self.loaders), self._unstepped.reading():
            return self.read()

    def glance(self) -> Description:
        dtensors = dtensors_among(tensors_held_by(self.target)) if may_have_dtensors() else []
        return Description(mesh=mesh_of(dtensors), is_partial=bool(dtensors))

    def describe(self) -> Description:
        self.loaders = loaders_in(self.target)
        about = Description(is_per_process=bool(self.loaders))
        if not may_have_dtensors():
            return about
        # The shards are these very tensors, and another state_dict() would make new ones.
        with generators_kept():
            self._described = self._read_now()
        # An optimizer's state has no DTensors before its first step.
        has_optimizer = any(
            isinstance(item, dict) and {"state", "param_groups"} <= item.keys()
            for item in values_within(self._described)
        )
        if dtensors_within(self._described) or (has_optimizer and self.glance().is_partial):
            describe_training(self.target, about)
        return with_shards_of(self._described, about)

    def capture(self) -> object:
        return self._read_now() if self._described is None else self._described

    def _kept_shards(self, live: object) -> list[Tensor]:
        if not (shards := list(map(local_of, dtensors_within(live)))):
            return []
        again = list(map(local_of, dtensors_within(self._read_now())))
        memory = set(map(storage_of, again))
        return [shard for shard in shards if storage_of(shard) in memory]

    def _drawing_loaders(self) -> dict[str, Any]:
        return {f"loader {i}": x for i, x in enumerate(filter(is_torchdata_loader, self.loaders))}

    def attributes(self) -> StateDict:
        loaders = self._drawing_loaders().items()
        draws = {name: {"kind": "progress", "value": draws_of(each)} for name, each in loaders}
        return draws | self._unstepped.record()

    def restore_draws(self, attributes: StateDict) -> None:
        for name, loader in self._drawing_loaders().items():
            if name in attributes and pending_state_of(loader) is not None:
                restore_draws(loader, attributes[name]["value"])

    def plan(self, saved: Saved) -> StatePlan:
        self._put_back = list(map(remember, self.loaders))
        live = self.capture()
        self._before = snapshot(live)
        if isinstance(live, dict) and not live and shows_state(self.target):
            self.remarks.changes.append(EMPTY_STATE)
        with self._unstepped.reading():
            weights, moments = model_tensors_in(live, self.target)
        kept = self._kept_shards(live)
        return StatePlan(live, kept=kept, weights=weights, optimizer_state=moments)

    def apply(self, state: Any, attributes: StateDict) -> None:
        self._given = outline_of(state)
        self._changes = list(changes_in(state, self._before))
        self._held = held_by(self.target)
        before = list(map(pending_state_of, self.loaders))
        self._saved_attributes = attributes
        self._unstepped.put_in()
        self.write(state)
        pairs = zip(self.loaders, before, strict=True)
        self._waiting = [loader for loader, old in pairs if pending_state_of(loader) is not old]
        for loader in self._waiting:
            settle(loader)
        self.restore_draws(attributes)

    def confirm(self) -> Evidence | None:
        # One that keeps a state for later may report its old one, or start when it is asked.
        if self._waiting or has_taken(self._changes, self._held, held_by(self.target)):
            return None
        return Evidence(self._given, self._read_now())

    def undo(self) -> None:
        self.write(self._before)
        self._unstepped.take_out()
        for put_back in self._put_back:
            put_back()

    def finish(self) -> None:
        self._unstepped.finish(self._saved_attributes)


class SteppingEntry(StatefulEntry):
    """Steps like an optimizer but is none, so its attributes are watched like an optimizer's."""

    @cached_property
    def _params(self) -> dict[str, Tensor]:
        holders = (self.target, *(inner.optimizer for inner in inner_optimizers(self.target)))
        params = (param for holder in holders for param in params_of(holder))
        return {f"parameter {i}": param for i, param in enumerate(params)}

    @cached_property
    def _attributes(self) -> Attributes:
        return Attributes(self.target, self._params)

    def describe(self) -> Description:
        about = super().describe()
        if about.steps:
            return about
        first_names = {p: name for name, p in reversed(self._params.items())}
        plain = {name: p for p, name in first_names.items() if type(p) in (Tensor, Parameter)}
        return replace(about, tensors=plain, steps=True)

    def attributes(self) -> StateDict:
        with self._unstepped.reading():  # It looks at the state_dict() too.
            described = self._attributes.described()
        return described | self._unstepped.record()

    def plan(self, saved: Saved) -> StatePlan:
        self.remarks.notes.append("its state is matched by position, not by name")
        return super().plan(saved)

    def apply(self, state: Any, attributes: StateDict) -> None:
        super().apply(state, attributes)
        self._attributes.restore(attributes)

    def undo(self) -> None:
        self._attributes.undo()
        super().undo()
