"""Subclasses of Tensor, and PyTorch's dtypes and layouts."""

from typing import Any

import torch

from .._torch import GET_LAYOUT, REBUILD_SUBCLASS, REBUILD_WRAPPER, local_of
from .classes import listed, name_of
from .registry import CALL, REFERENCE, Codec, Described, register
from .subclasses import Named, class_with_parts, has_parts, pickled_state, put_together


def _describe(value: object) -> Any:
    if isinstance(value, torch.dtype):
        return Described("torch", str(value).removeprefix("torch."), REFERENCE)
    if not isinstance(value, torch.Tensor):
        return NotImplemented
    tensor = local_of(value)
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return tensor
    if not has_parts(tensor):
        raise TypeError(
            f"is a {type(tensor).__name__}; a subclass of Tensor is saved only if it declares its "
            "parts with __tensor_flatten__()"
        )
    state = pickled_state(tensor)
    cls = Described(*name_of(type(tensor)), REFERENCE)
    strided = Described(*GET_LAYOUT, CALL, ("torch.strided",))
    layout = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), strided)
    # A file's tensors are on the CPU.
    wrapper = (cls, tensor.dtype, *layout, torch.device("cpu"), False)
    maker = Described(*REBUILD_WRAPPER, REFERENCE)
    return Described(*REBUILD_SUBCLASS, CALL, (maker, cls, wrapper, state))


def _rebuild(saved: Described) -> object:
    if saved.maker == GET_LAYOUT:
        if saved.arguments != ("torch.strided",):
            raise TypeError("holds a sparse tensor in a compressed layout; only COO is read")
        return torch.strided
    if saved.maker == REBUILD_SUBCLASS and saved.form == CALL:
        return put_together(*saved.arguments)
    if saved.form != REFERENCE:
        return NotImplemented
    if saved.module == "torch" and isinstance(vars(torch).get(saved.name), torch.dtype):
        return vars(torch)[saved.name]
    is_unlisted = class_with_parts(*saved.maker) and not listed(*saved.maker)
    return Named(*saved.maker) if saved.maker == REBUILD_WRAPPER or is_unlisted else NotImplemented


register(Codec(_describe, _rebuild))
