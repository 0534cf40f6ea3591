"""Entries for a model and an optimizer whose state_dict() the framework saves itself."""

from functools import cached_property
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from .._entries.attributes import Attributes
from .._entries.module_buckets import BUCKETS_KEY, order_of, reducer_of, sort_buckets
from .._entries.module_names import PlainNames
from .._entries.module_trial import AttributeTrial
from .._entries.module_unsaved import Unsaved
from .._entries.optimizer_inner import params_of
from .._entries.protocol import Description, Entry, ModulePlan, Role, Saved, StateDict, StatePlan
from .._entries.shards import shard_of
from .._entries.wrappers import unwrapped
from .._torch import Reducer, is_dtensor, local_of, with_versions
from .optimizers import NamedOptimizer


class HeldModel(Entry):
    """`replica` is DDP's wrapper around it."""

    def __init__(
        self, module: Module, unsaved: Unsaved, replica: Module | None, are_all_here: bool
    ) -> None:
        self._module = module
        self._unsaved = unsaved
        self._replica = replica
        self._are_all_here = are_all_here
        self._names = PlainNames(module)
        self._counts = AttributeTrial(self._names.parts)

    def _parameters(self) -> dict[str, Tensor]:
        return {self._names.plain(k): local_of(p) for k, p in self._module.named_parameters()}

    def _reducer(self) -> Reducer | None:
        """Sorting it is collective."""
        if self._replica is None or not dist.is_initialized():
            return None
        reducer = reducer_of(self._replica, dist.get_world_size())
        return reducer if reducer and (self._are_all_here or reducer.is_sorted()) else None

    def glance(self) -> Description:
        return Description(Role.module, parameters=self._parameters)

    def capture(self) -> StateDict:
        versions = self._unsaved.record(self._names.parts)
        if reducer := self._reducer():
            versions[BUCKETS_KEY] = {"order": order_of(reducer, self._parameters())}
        return with_versions({}, versions)

    def plan(self, saved: Saved) -> ModulePlan:
        self._saved = saved.versions or {}
        self._saved_counts = self._unsaved.compare(self._names.parts, self._saved, self.remarks)
        return ModulePlan(set(), set(), [], set(), [], [], "")

    def apply(self, state: Any, attributes: StateDict) -> None:
        self._counts.apply(self._saved_counts, self.remarks)

    def undo(self) -> None:
        self._counts.undo()

    def finish(self) -> None:
        if (order := self._saved.get(BUCKETS_KEY, {}).get("order")) and (
            reducer := self._reducer()
        ):
            sort_buckets(reducer, self._parameters(), order)


class HeldOptimizer(Entry):
    """Shows the engine what is trained. The shards that stock code writes lack its attributes."""

    def __init__(self, named: NamedOptimizer) -> None:
        self._optimizer = unwrapped(named.optimizer)
        own = set(map(id, params_of(named.optimizer)))
        first = {id(param): (name, param) for name, param in reversed(named.named)}
        self._params = dict(pair for key, pair in reversed(first.items()) if key in own)

    def glance(self) -> Description:
        return Description(
            tensors={name: local_of(param) for name, param in self._params.items()},
            shards=[shard_of(name, p) for name, p in self._params.items() if is_dtensor(p)],
            steps=True,
        )

    @cached_property
    def _attributes(self) -> Attributes:
        return Attributes(self._optimizer, self._params)

    def capture(self) -> StateDict:
        return {}

    def attributes(self) -> StateDict:
        return self._attributes.described() if any(map(is_dtensor, self._params.values())) else {}

    def plan(self, saved: Saved) -> StatePlan:
        return StatePlan({})

    def apply(self, state: Any, attributes: StateDict) -> None:
        self._attributes.restore(attributes)

    def undo(self) -> None:
        self._attributes.undo()
