"""Tensor subclasses that are made of parts, which they declare with __tensor_flatten__().

One is saved as torch.save() pickles it, and put together again from its attributes alone.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._results import Problem
from .._torch import PARAMETER_MARK, REBUILD_WRAPPER, is_dtensor, is_only_a_wrapper, make_wrapper
from .classes import imported_class, listed, merged, name_of, set_attributes, values_within


@dataclass(frozen=True)
class Named:
    """Stands for a class or function that a file names, so that nothing can call it."""

    module: str
    name: str


def has_parts(value: object) -> bool:
    return (
        hasattr(type(value), "__tensor_flatten__")
        and isinstance(value, Tensor)
        and not is_dtensor(value)
    )


def is_only_data(value: object) -> bool:
    """Whether it is a Parameter of a subclass that state_dict() takes for a plain tensor."""
    return (
        type(value) is not nn.Parameter
        and isinstance(value, nn.Parameter)
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not is_lazy(value)
        and type(value.detach()) is Tensor
    )


def parts_of(tensor: Any) -> dict[str, Any]:
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def attributes_of_tensor(tensor: Tensor) -> dict[str, Any]:
    attributes = merged(object.__getstate__(tensor))
    attributes.pop(PARAMETER_MARK, None)
    return attributes


def class_with_parts(module: str, name: str) -> Any:
    cls = listed(module, name) or imported_class(module, name)
    is_tensor = isinstance(cls, type) and issubclass(cls, Tensor)
    is_known = is_tensor and hasattr(cls, "__tensor_flatten__") and name != "DTensor"
    return cls if is_known else None


def _has_own_state(cls: Any) -> bool:
    """Its state means something only to its own code, which may run only if it is listed."""
    has_own = cls.__getstate__ is not object.__getstate__
    if has_own and not listed(*name_of(cls)):
        raise TypeError(
            f"is a {cls.__qualname__}, which has a __getstate__(), so it must be listed with "
            "torch.serialization.add_safe_globals()"
        )
    return has_own


def pickled_state(tensor: Any) -> Any:
    cls = type(tensor)
    if class_with_parts(*name_of(cls)) is None:
        raise TypeError(
            f"is a {cls.__qualname__}, which a load could not find; define it at a module's top "
            "level, or list it with torch.serialization.add_safe_globals()"
        )
    if not is_only_a_wrapper(tensor):
        raise TypeError(f"is a {cls.__qualname__}, which is more than a wrapper of its parts")
    if _has_own_state(cls):
        return tensor.__getstate__()
    # A twin lacks what other code has hung on this one, such as torch.compile's marks.
    context = tensor.__tensor_flatten__()[1]
    twin = cls.__tensor_unflatten__(parts_of(tensor), context, tensor.shape, tensor.stride())
    own = attributes_of_tensor(twin)
    state = {name: item for name, item in attributes_of_tensor(tensor).items() if name in own}
    slots = {name: state.pop(name) for name in list(state) if name not in vars(tensor)}
    return (state, slots) if slots else state


def _wrapper(cls: Any, dtype: Any, shape: Any, strides: Any, offset: int, state: Any) -> Tensor:
    """It lies where its parts do."""
    devices = [part.device for part in values_within(state) if isinstance(part, Tensor)]
    device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
    return make_wrapper(cls, shape, strides, offset, dtype=dtype, device=device)


def put_together(maker: Any, named: Any, arguments: Any, state: Any) -> Tensor:
    """Takes the arguments of PyTorch's _rebuild_from_type_v2()."""
    cls = class_with_parts(
        *((named.module, named.name) if type(named) is Named else name_of(named))
    )
    if maker != Named(*REBUILD_WRAPPER) or cls is None:
        raise TypeError("is of a subclass of Tensor that does not declare its parts")
    _, dtype, shape, strides, offset, *_ = arguments
    tensor = _wrapper(cls, dtype, shape, strides, offset, state)
    may_run = _has_own_state(cls) or listed(*name_of(cls))
    if may_run and cls.__setstate__ is not Tensor.__setstate__:
        cls.__setstate__(tensor, state)
    else:
        set_attributes(tensor, merged(state))
    return tensor


def _twin_of(tensor: Tensor, device: torch.device | None) -> Tensor:
    """It shares its memory unless it has moved. A subclass need not implement detach() or to()."""
    if not has_parts(tensor):
        return tensor.detach().to(device)
    state = {
        name: _twin_of(item, device) if isinstance(item, Tensor) else item
        for name, item in attributes_of_tensor(tensor).items()
    }
    layout = (tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
    twin = _wrapper(type(tensor), *layout, state)
    set_attributes(twin, state)
    return twin


def on_device(value: Any, device: torch.device) -> Any:
    """Moves only the tensors that have parts, which the runtime leaves on the CPU."""
    if type(value) is dict:
        return {key: on_device(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(on_device(item, device) for item in value)
    is_astray = has_parts(value) and value.device != device
    return _twin_of(value, device) if is_astray else value


def snapshot(value: Any, kept: dict[int, Any] | None = None) -> Any:
    """A copy that shares its tensors' memory, which the engine restores after a write.

    `kept` has the objects that need no copy, by id.
    """
    memo = dict(kept or {})
    for item in values_within(value):
        is_dense = (
            isinstance(item, Tensor) and item.layout == torch.strided and not item.is_quantized
        )
        if is_dense and id(item) not in memo:
            memo[id(item)] = _twin_of(item, None)
    return copy.deepcopy(value, memo)


def misfits(saved: object, live: object, path: str) -> Iterator[Problem]:
    """Why `live` cannot be filled from `saved`."""

    def problem(code: str, verb: str, found: object, expected: object) -> Problem:
        return Problem(code, (path,), f"{verb} {found}, expected {expected}")

    are_unlike = (has_parts(saved) or has_parts(live)) and type(saved) is not type(live)
    if are_unlike or isinstance(saved, Tensor) != isinstance(live, Tensor):
        yield problem("wrong_type", "is a", type(saved).__name__, type(live).__name__)
    elif not isinstance(saved, Tensor) or not isinstance(live, Tensor):
        return
    elif saved.shape != live.shape:
        yield problem("wrong_shape", "has shape", list(saved.shape), list(live.shape))
    elif saved.dtype != live.dtype:
        yield problem("wrong_dtype", "has dtype", saved.dtype, live.dtype)
    elif has_parts(live):
        given, own = attributes_of_tensor(saved), attributes_of_tensor(live)
        for name in {**given, **own}:
            if name in given or any(own[name] is part for part in parts_of(live).values()):
                yield from misfits(given.get(name), own.get(name), f"{path}.{name}")
