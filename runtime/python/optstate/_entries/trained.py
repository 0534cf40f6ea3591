"""The parameters that an object trains through optimizers inside it."""

import inspect
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from .._torch import is_dtensor, local_of, storage_of
from .._values.classes import values_within
from .holdings import held_by
from .module_names import PlainNames
from .optimizer_inner import params_of
from .optimizer_names import Pairs
from .protocol import Description
from .shards import shard_of


def _held(holder: object) -> list[object]:
    """held_by() does not look into an optimizer, which may be a container of others."""
    held = held_by(holder)
    inside = [held_by(vars(each)) for each in held if isinstance(each, Optimizer)]
    return held + [item for items in inside for item in items]


def tensors_held_by(holder: object) -> Iterator[Tensor]:
    for item in held_by(holder):
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, Module):
            yield from item.parameters()
        elif isinstance(item, Optimizer):
            yield from params_of(item)


def _reached(holder: object) -> list[object]:
    """What it holds, and the variables from outside that its state_dict() names."""
    try:
        named = inspect.getclosurevars(holder.state_dict)  # type: ignore[attr-defined]
    except (AttributeError, TypeError, ValueError):  # No Python function, or an unbound variable.
        return _held(holder)
    return [
        *_held(holder),
        *named.nonlocals.values(),
        *dict(sorted(named.globals.items())).values(),
    ]


def optimizers_held_by(holder: object) -> list[Optimizer]:
    """Those with a state of their own, each once."""
    held = {id(item): item for item in _reached(holder) if isinstance(item, Optimizer)}
    return [each for each in held.values() if {"state", "param_groups"} <= vars(each).keys()]


def plain_tensors(values: Iterable[object]) -> Iterator[Tensor]:
    tensors = (local_of(value) for value in values if isinstance(value, Tensor))
    return (t for t in tensors if type(t) in (Tensor, Parameter) and t.layout == torch.strided)


def model_tensors_in(state: object, holder: object) -> tuple[list[Tensor], list[Tensor]]:
    """Those of its state's tensors that are its modules', and those that are its optimizers'."""
    if not (tensors := list(plain_tensors(values_within(state)))):
        return [], []
    modules = [item for item in _reached(holder) if isinstance(item, Module)]
    own = (t for module in modules for t in (*module.parameters(), *module.buffers()))
    weights = set(map(storage_of, plain_tensors(own)))
    states = [list(each.state.values()) for each in optimizers_held_by(holder)]
    moments = {storage_of(t) for t in plain_tensors(values_within(states)) if t.ndim}
    return (
        [t for t in tensors if storage_of(t) in weights],
        [t for t in tensors if storage_of(t) in moments],
    )


def describe_training(holder: object, about: Description, named: Pairs | None = None) -> None:
    """If it holds optimizers, the run's gradients and generators are then saved with it."""
    held = _held(holder)
    optimizers = [item for item in held if isinstance(item, Optimizer)]
    pairs = list(named or ())
    for group in (group for each in optimizers for group in getattr(each, "param_groups", ())):
        pairs += zip(group.get("param_names", ()), group["params"], strict=False)
    for module in (item for item in held if isinstance(item, Module)):
        plain = PlainNames(module).plain
        pairs += [(plain(name), param) for name, param in module.named_parameters()]
    names = {id(param): name for name, param in reversed(pairs)}
    params: dict[str, Tensor] = {}
    for param in {id(p): p for each in optimizers for p in params_of(each)}.values():
        name = names.get(id(param))
        params[f"parameter {len(params)}" if name is None or name in params else name] = param
    about.tensors = {name: local_of(param) for name, param in params.items()}
    about.shards = [shard_of(name, param) for name, param in params.items() if is_dtensor(param)]
    about.steps = bool(params)
