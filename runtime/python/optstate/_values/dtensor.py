"""DTensors as local tensors and boxes."""

import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._results import refuse


def is_dtensor(value: object) -> bool:
    if type(value) is Tensor:
        return False
    # Importing it takes a second, and a program that has a DTensor has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def dtensors_among(tensors: Iterable[Tensor]) -> list[Tensor]:
    if "torch.distributed.tensor" not in sys.modules:
        return []
    return list(filter(is_dtensor, tensors))


def local_of(tensor: Any) -> Tensor:
    """The same object each time, which to_local() does not give."""
    local: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def offsets_of(name: str, tensor: Any) -> list[int]:
    if any(placement.is_partial() for placement in tensor.placements):
        refuse("unsupported", name, "is a DTensor that still awaits a reduction")
    chunks = tensor.__create_chunk_list__()
    local = local_of(tensor)
    if len(chunks) != 1 or tuple(chunks[0].sizes) != local.shape or local.ndim != tensor.ndim:
        refuse("unsupported", name, "is a DTensor whose shard is not one rectangular slice")
    # An empty shard may be said to start past the end.
    bounds = zip(chunks[0].offsets, tensor.shape, local.shape, strict=True)
    return [min(offset, whole - part) for offset, whole, part in bounds]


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
    # DTensor.from_local() would move it to the mesh's device, though its parameter is offloaded.
    meta = param._spec.tensor_meta._replace(dtype=value.dtype)
    spec = dataclasses.replace(param._spec, tensor_meta=meta)
    return sys.modules["torch.distributed.tensor"].DTensor(value, spec, requires_grad=False)
