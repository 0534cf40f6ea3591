"""What a class's own code does with its attributes, read from its bytecode. None of it is run."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import NamedTuple, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., object])

_NOT_TRAINING = {
    *("__init__", "__post_init__", "__getstate__", "__setstate__", "__repr__", "__str__"),
    *("state_dict", "load_state_dict", "_load_from_state_dict", "set_extra_state"),
}


def cached_by_class(function: _Function) -> _Function:
    """Unlike functools.cache, it keeps the signature, in which mypy takes a class for hashable."""
    return cast(_Function, functools.cache(function))


class Habits(NamedTuple):
    used: frozenset[str]
    assigned: frozenset[str]
    counted: frozenset[str]
    """Assigned by an operator such as +=, or from its old value and no argument."""
    computed_from_arguments: frozenset[str]
    copied_from_arguments: frozenset[str]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _methods_of(cls: type) -> dict[str, list[CodeType]]:
    """By name, with those that they override. PyTorch's own keep all they need in state_dict()."""
    methods: dict[str, list[CodeType]] = {}
    for owner in (each for each in cls.__mro__ if not each.__module__.startswith("torch.")):
        for name, item in vars(owner).items():
            for function in (item.fget, item.fset) if isinstance(item, property) else (item,):
                if inspect.isfunction(function) and hasattr(inspect.unwrap(function), "__code__"):
                    methods.setdefault(name, []).extend(_nested(inspect.unwrap(function).__code__))
    return methods


def _habits_in(codes: Iterable[CodeType]) -> Habits:
    used, assigned, counted, computed, copied = (set[str]() for _ in Habits._fields)
    for code in codes:
        used.update(code.co_names)
        statement: list[dis.Instruction] = []
        for instruction in dis.get_instructions(code):
            if instruction.opname == "STORE_ATTR":
                name = instruction.argval
                assigned.add(name)
                loads = [
                    each
                    for each in statement
                    if each.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
                ]
                has_arguments = any(x.argval not in ("self", ("self", "self")) for x in loads)
                reads_it = any((x.opname, x.argval) == ("LOAD_ATTR", name) for x in statement)
                if reads_it and (statement[-1].opname == "SWAP" or not has_arguments):
                    counted.add(name)
                if has_arguments:
                    computed.add(name)
                    copied.update([name] if loads == statement else [])
            ends = instruction.opname.startswith(("STORE_", "POP_TOP", "RESUME"))
            statement = [] if ends else [*statement, instruction]
    return Habits(*map(frozenset, (used, assigned, counted, computed, copied)))


@cached_by_class
def habits_of(cls: type, start: str | None = None) -> Habits:
    """Of the method `start` and all that it calls, or else of all that may run during training."""
    methods = _methods_of(cls)
    reached = [start] if start else [name for name in methods if name not in _NOT_TRAINING]
    for name in reached if start != "__init__" else ():
        called = {each for code in methods.get(name, ()) for each in code.co_names}
        reached += (called & methods.keys()) - _NOT_TRAINING - set(reached)
    return _habits_in(code for name in reached for code in methods.get(name, ()))
