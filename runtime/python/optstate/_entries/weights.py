"""A dict of tensors by name, which an export takes in place of a module."""

from collections.abc import Mapping
from typing import NoReturn

from torch import Tensor

from .._results import refuse
from .._torch import is_dtensor, local_of
from .protocol import Description, Entry, Role, StateDict
from .shards import dtensors_among, shard_of


class WeightsEntry(Entry):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights

    def glance(self) -> Description:
        return Description(Role.module, is_partial=bool(dtensors_among(self._weights.values())))

    def describe(self) -> Description:
        for name, value in self._weights.items():
            if not isinstance(name, str) or not isinstance(value, Tensor):
                refuse("unsupported", str(name), "is no tensor under a name")
        tensors = self.capture()
        shards = [shard_of(name, t) for name, t in self._weights.items() if is_dtensor(t)]
        return Description(
            Role.module, tensors, parameters=tensors.copy, shards=shards, is_partial=bool(shards)
        )

    def capture(self) -> StateDict:
        return {name: local_of(tensor) for name, tensor in self._weights.items()}

    def plan(self, *_: object) -> NoReturn:
        raise TypeError("exported weights are never loaded")

    def apply(self, *_: object) -> None:
        self.plan()
