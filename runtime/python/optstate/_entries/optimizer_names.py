"""The names of an optimizer's parameters."""

from collections.abc import Iterable, Mapping, Sequence
from operator import is_
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _core
from .._results import refuse
from .wrappers import unwrapped

NamedParameters = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]
Pairs = list[tuple[str, Tensor]]
_T = TypeVar("_T")

_HOW_TO_NAME = (
    "pass model.named_parameters() as the argument after the optimizer, or put the optimizer and "
    "its model into one Checkpoint"
)


def list_names(named_parameters: NamedParameters | None) -> Pairs | None:
    if isinstance(named_parameters, torch.nn.Module):
        raise TypeError("pass model.named_parameters(), not the model")
    if isinstance(named_parameters, Mapping):
        return list(named_parameters.items())
    return None if named_parameters is None else list(named_parameters)


class KeptNames:
    """The names that a Checkpoint was given for an optimizer. They follow replace()."""

    def __init__(self, optimizer: object, named_parameters: NamedParameters | None) -> None:
        self.optimizer = unwrapped(optimizer)
        self.pairs = list_names(named_parameters)
        _all_kept.add(self)


_all_kept: WeakSet[KeptNames] = WeakSet()


def known_name(optimizer: Optimizer, param: Tensor) -> str:
    pairs = (pair for kept in _all_kept if kept.optimizer is optimizer for pair in kept.pairs or ())
    return next((name for name, tensor in pairs if tensor is param), "the parameter")


def follow_replacement(optimizer: Optimizer, old: Tensor, new: Tensor) -> None:
    for kept in _all_kept:
        if kept.optimizer is optimizer and kept.pairs is not None:
            kept.pairs = [(name, new if tensor is old else tensor) for name, tensor in kept.pairs]


def _own_names(optimizer: Optimizer) -> Pairs:
    named: Pairs = []
    for number, group in enumerate(optimizer.param_groups):
        names, params = group.get("param_names", ()), group["params"]
        if len(names) > len(params):  # One was removed, and nothing tells which.
            counts = f"has {len(names)} param_names for {len(params)} params"
            refuse("ambiguous", f"param_groups[{number}]", f"{counts}; {_HOW_TO_NAME}")
        named += zip(names, params, strict=False)
    return named


def by_identity(keys: list[Any], values: list[_T], wanted: list[Tensor], absent: _T) -> list[_T]:
    """The value of each that is among the distinct `keys`. A tensor's hash is a Python function."""
    if len(keys) == len(wanted) and all(map(is_, keys, wanted)):
        return values
    distinct, (_, positions) = _core.number_objects([keys, wanted])
    return list(map((values + [absent] * (len(distinct) - len(keys))).__getitem__, positions))


def _names_by_tensor(named: Pairs) -> tuple[list[Tensor], list[Sequence[str]]]:
    if set(map(type, named)) == {tuple}:
        by_name = dict(named)
        tensors = _core.number_objects([by_name.values()])[0]
        if len(tensors) == len(named) and set(map(type, by_name)) == {str}:
            return tensors, list(zip(by_name))
    owners: dict[str, Tensor] = {}
    names: dict[int, list[str]] = {}
    for pair in named:
        if isinstance(pair, Tensor) or not isinstance(pair[0], str):
            raise TypeError("pass names with the tensors, such as model.named_parameters()")
        name, tensor = pair
        if name not in owners:
            names.setdefault(id(tensor), []).append(name)
        if owners.setdefault(name, tensor) is not tensor:
            refuse("ambiguous", name, "two tensors have this name; give each its own")
    return [owners[own[0]] for own in names.values()], list(names.values())


def names_of(
    optimizer: Optimizer,
    params: list[Tensor],
    named: Pairs | None,
    namer: Optimizer,
    may_lack: bool,
) -> list[Sequence[str]]:
    """Of each of `params`. Without `named`, they are in `namer`'s groups."""
    tensors, known = _names_by_tensor(_own_names(namer) if named is None else named)
    names = by_identity(tensors, known, params, ())
    if all(names) or (may_lack and named is None):
        return names
    param = params[names.index(())]
    where = next(
        f"param_groups[{number}].params[{i}]"
        for number, group in enumerate(optimizer.param_groups)
        for i, member in enumerate(group["params"])
        if member is param
    )
    why = _HOW_TO_NAME if named is None else "none was given"
    refuse("missing", where, f"has no name (shape {list(param.shape)}); {why}")
