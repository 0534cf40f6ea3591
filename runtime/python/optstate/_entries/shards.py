"""DTensors as local tensors and boxes."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor

from .._results import Error, Problem, refuse
from .._torch import chunks_of, dtensor_like, is_dtensor, local_of
from .._values.classes import values_within
from .protocol import Shard

_State = TypeVar("_State")


def dtensors_among(tensors: Iterable[Tensor]) -> list[Tensor]:
    if "torch.distributed.tensor" not in sys.modules:
        return []
    return list(filter(is_dtensor, tensors))


def shard_of(name: str, tensor: Any) -> Shard:
    if any(placement.is_partial() for placement in tensor.placements):
        refuse("unsupported", name, "is a DTensor that still awaits a reduction")
    chunks, local = chunks_of(tensor), local_of(tensor)
    if len(chunks) != 1 or tuple(chunks[0][1]) != local.shape or local.ndim != tensor.ndim:
        refuse("unsupported", name, "is a DTensor whose shard is not one rectangular slice")
    # An empty shard may be said to start past the end.
    bounds = zip(chunks[0][0], tensor.shape, local.shape, strict=True)
    return Shard(
        local, list(tensor.shape), [min(at, whole - part) for at, whole, part in bounds], tensor
    )


def require_no_shards(state: _State) -> _State:
    if dtensors_among(values_within(state)):
        why = "holds a DTensor, which belongs in a module"
        raise Error(why, [Problem("unsupported", (), why)])
    return state


def require_same_layout(name: str, param: Any, state: dict[Any, Any]) -> None:
    for key, value in state.items():
        if is_dtensor(value) and not (
            is_dtensor(param) and (value.shape, value.placements) == (param.shape, param.placements)
        ):
            refuse("unsupported", name, f"{key} is a DTensor laid out unlike its parameter")


def distributed_like(param: Any, value: Any, live: object) -> Any:
    """A loaded value of the parameter's local shape as a DTensor, unless the live one was none."""
    if isinstance(value, dict):
        own = live if isinstance(live, dict) else {}
        return {key: distributed_like(param, item, own.get(key)) for key, item in value.items()}
    if is_dtensor(value):
        return value
    if not isinstance(value, Tensor) or value.ndim == 0 or value.shape != local_of(param).shape:
        return value
    if isinstance(live, Tensor) and (not is_dtensor(live) or local_of(live) is value):
        return live if is_dtensor(live) else value
    return dtensor_like(param, value)
