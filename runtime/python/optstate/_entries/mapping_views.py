"""Tensors in a dict that are really a model's: replacing one would leave the model as it was."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._values.classes import attributes_in
from .._values.subclasses import attributes_of_tensor, has_parts, misfits, parts_of


def _storage_of(tensor: Any) -> int | None:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage()._cdata if is_plain else None


def _storages_of(tensor: Any) -> set[int | None]:
    if has_parts(tensor):
        return set().union(*map(_storages_of, parts_of(tensor).values()))
    return {_storage_of(tensor)} - {None}


def _storages_in_training() -> set[int | None]:
    """A detached view does not lead to its parameter, so all live ones are looked at."""
    tensors: list[Any] = []
    for held in gc.get_objects():
        classes = type(held).__mro__
        if nn.Parameter in classes:
            tensors.append(held)
        elif nn.Module in classes:
            tensors += vars(held).get("_buffers", {}).values()
            tensors += filter(has_parts, vars(held).get("_parameters", {}).values())
        elif Optimizer in classes:
            tensors += (p for group in vars(held).get("param_groups", ()) for p in group["params"])
    return set().union(*map(_storages_of, tensors))


def _filled(
    live: Any,
    saved: Any,
    path: str,
    in_training: Callable[[], set[int | None]],
    before: list[tuple[Tensor, Tensor]],
) -> Any:
    if isinstance(live, dict) and isinstance(saved, dict):
        for key in live.keys() & saved.keys():
            saved[key] = _filled(live[key], saved[key], f"{path}[{key!r}]", in_training, before)
    elif type(live) in (list, tuple) and type(saved) is type(live) and len(live) == len(saved):
        return type(saved)(
            _filled(a, b, f"{path}[{i}]", in_training, before)
            for i, (a, b) in enumerate(zip(live, saved, strict=True))
        )
    elif type(saved) is type(live) and (attributes := attributes_in(saved)):
        for name, item in _filled(
            attributes_in(live), attributes, path, in_training, before
        ).items():
            object.__setattr__(saved, name, item)
    elif has_parts(live) and _storages_of(live) & in_training():
        for _, where, message in misfits(saved, live, path):
            raise ValueError(f"{where} is a model's tensor, and the file's {message}")
        own = attributes_of_tensor(live)
        for name, item in _filled(
            own, attributes_of_tensor(saved), path, in_training, before
        ).items():
            if item is not own.get(name) and repr(item) != repr(own.get(name)):
                raise ValueError(f"{path} is a model's tensor, and was saved with another {name}")
        return live
    elif _storage_of(live) is not None and _storage_of(live) in in_training():
        if not isinstance(saved, Tensor) or (saved.shape, saved.dtype) != (live.shape, live.dtype):
            raise ValueError(
                f"{path} is a model's tensor, and was saved with another shape or dtype"
            )
        before.append((live, live.detach().clone()))
        live.detach().copy_(saved)
        return live
    return saved


def fill_views(
    live: dict[Any, Any], saved: dict[Any, Any], before: list[tuple[Tensor, Tensor]]
) -> Any:
    """`saved`, with each such tensor of `live` filled and kept. `before` gets their old values."""
    return _filled(live, saved, "", functools.cache(_storages_in_training), before)
