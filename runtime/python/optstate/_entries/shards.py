"""DTensors as local tensors and boxes."""

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._results import refuse
from .._torch import chunks_of, dtensor_like, is_dtensor, local_of
from .._values.classes import values_within
from .._values.subclasses import has_parts
from .optimizer_inner import inner_optimizers, params_of
from .protocol import Description, Shard


def may_have_dtensors() -> bool:
    return "torch.distributed.tensor" in sys.modules and dist.is_initialized()


def dtensors_among(tensors: Iterable[Tensor]) -> list[Tensor]:
    if "torch.distributed.tensor" not in sys.modules:
        return []
    return list(filter(is_dtensor, tensors))


def dtensors_within(state: object) -> list[Tensor]:
    return dtensors_among(values_within(state))


def mesh_of(dtensors: Iterable[Any]) -> list[tuple[str, int, int]]:
    dims = []
    for mesh in dict.fromkeys(each.device_mesh for each in dtensors):
        ranks = mesh.mesh
        for dim, size in enumerate(ranks.shape):
            first, *others = ranks.movedim(dim, 0).reshape(size, -1)[:2, 0].tolist()
            name = mesh.mesh_dim_names[dim] if mesh.mesh_dim_names else ""
            dims += [(name, size, second - first) for second in others]
    return dims


def _is_interleaved(tensor: Any) -> bool:
    """A strided shard is one slice if later dimensions of the mesh make its first split."""
    pairs = list(zip(tensor.placements, tensor.device_mesh.shape, strict=True))
    for i, (placement, size) in enumerate(pairs):
        factor = getattr(placement, "split_factor", 1)
        if size > 1 and factor > 1:
            later = (n for other, n in pairs[i + 1 :] if getattr(other, "dim", -1) == placement.dim)
            if math.prod(later) % factor:
                return True
    return False


def shard_of(name: str, tensor: Any) -> Shard:
    if tensor.device_mesh.get_coordinate() is None:
        return Shard(local_of(tensor), list(tensor.shape), [], tensor)
    if _is_interleaved(tensor):
        why = "is a DTensor whose shards are interleaved; redistribute it to plain shards"
        refuse("unsupported", name, why)
    if any(placement.is_partial() for placement in tensor.placements):
        refuse("unsupported", name, "is a DTensor that still awaits a reduction; redistribute() it")
    chunks, local = chunks_of(tensor), local_of(tensor)
    if len(chunks) != 1 or tuple(chunks[0][1]) != local.shape or local.ndim != tensor.ndim:
        refuse(
            "unsupported",
            name,
            "is a DTensor whose shard is not one rectangular slice; redistribute() it",
        )
    # An empty shard may be said to start past the end.
    bounds = zip(chunks[0][0], tensor.shape, local.shape, strict=True)
    return Shard(
        local, list(tensor.shape), [min(at, whole - part) for at, whole, part in bounds], tensor
    )


def with_shards_of(state: object, about: Description) -> Description:
    """Adds the DTensors that lie anywhere in an entry's state."""
    dtensors = dtensors_within(state)
    names = {id(v): str(k) for k, v in state.items()} if isinstance(state, Mapping) else {}
    about.shards = shards = list(about.shards)
    for tensor in dtensors:
        name = names.get(id(tensor), "a tensor of its state")
        if has_parts(local_of(tensor)):
            refuse("unsupported", name, "is a DTensor of a tensor subclass; add its module itself")
        shards.append(shard_of(name, tensor))
    about.mesh = mesh_of(shard.whole for shard in about.shards)
    about.is_partial = bool(about.shards)
    return about


def require_same_layout(name: str, param: Any, state: dict[Any, Any]) -> None:
    for key, value in state.items():
        if is_dtensor(value) and not (
            is_dtensor(param) and (value.shape, value.placements) == (param.shape, param.placements)
        ):
            refuse("unsupported", name, f"{key} is a DTensor laid out unlike its parameter")


def refuse_loose_dtensors(optimizer: Any, beside_state: object) -> None:
    """Adding only the optimizers inside a wrapper would lose what it keeps itself."""
    if not (loose := dtensors_within(beside_state)):
        return
    inner = [each.optimizer for each in inner_optimizers(optimizer)]
    states = [list(getattr(each, "state", {}).values()) for each in inner]
    theirs = dtensors_within([states, [list(params_of(each)) for each in inner]])
    if set(map(id, loose)) <= set(map(id, theirs)):
        cure = "add the optimizers inside it, as a list"
    else:
        cure = 'name a schema for its own state, such as kind="lookahead" for that wrapper'
    refuse("unsupported", "state_dict()", f"has a DTensor that is no one parameter's; {cure}")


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
