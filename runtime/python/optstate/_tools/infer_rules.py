"""Finding the simplest expression that explains some samples.

Schema expressions compute as Python's do, so a candidate is tried by evaluating it. Each is made
here, from fixed text and from names that are identifiers.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from types import CodeType, SimpleNamespace
from typing import Any

from torch import Tensor

Scope = dict[str, Any]
Observed = Sequence[tuple[Scope, Any]]

_FUNCTIONS = {"__builtins__": {}, "min": min, "max": max, "ceil": math.ceil, "prod": math.prod}
_SHAPES = [
    "param.shape",
    "[*param.shape[:-1], 1]",
    "[*param.shape[:-2], 1, param.shape[-1]]",
    "param.shape[:-1]",
    "[*param.shape[:-2], param.shape[-1]]",
    "param.shape[1:]",
    "[param.shape[0]] + [1] * (param.ndim - 1)",
    "[param.shape[index]] * 2",
    "[1] * index + [param.shape[index]] + [1] * (param.ndim - index - 1)",
    "param.shape if param.ndim > 0 else [1]",
]
_SIZES = [
    *(f"param.shape[{i}]" for i in (0, 1, -1, -2, 2, 3, 4)),
    *("param.shape[index]", "param.numel", "params.numel", "params.real_numel", "param.ndim"),
    "max(param.ndim, 1)",
    *("prod(param.shape[1:])", "prod(param.shape[:-1])", "min(param.shape)", "max(param.shape)"),
    *(f"ceil(param.numel / {2**i})" for i in range(1, 13)),
]


@functools.cache
def _compiled(text: str) -> CodeType:
    return compile(text, "<rule>", "eval")


def _value(text: str, scope: Scope) -> Any:
    try:
        return eval(_compiled(text), _FUNCTIONS, scope)
    except (ArithmeticError, LookupError, NameError, TypeError, ValueError):
        return ...


def scope_of(shape: Sequence[int], everyone: Sequence[Tensor], options: dict[str, Any]) -> Scope:
    param = SimpleNamespace(shape=list(shape), ndim=len(shape), numel=math.prod(shape))
    return {
        "param": param,
        "params": SimpleNamespace(
            numel=sum(p.numel() for p in everyone),
            real_numel=sum(p.numel() * (1 + p.is_complex()) for p in everyone),
        ),
        "group": SimpleNamespace(**options),
    }


def _explains(text: str, observed: Observed) -> bool:
    return all(_value(text, scope) == found for scope, found in observed)


def _distinct(observed: Observed) -> Observed:
    return list({repr(pair): pair for pair in observed}.values())


class RuleFinder:
    def __init__(self, kinds: dict[str, str]) -> None:
        """`kinds` has the schema's type for each option that rules may read."""
        # A flag comes first, since the factory may have sorted the groups by shape.
        self._tests = [
            (f"group.{n}", f"not group.{n}") for n, kind in kinds.items() if kind == "bool"
        ]
        self._tests += [(f"param.ndim > {n}", f"param.ndim <= {n}") for n in (1, 2, 0)]
        self._tests += [(f"param.ndim == {n}", f"param.ndim != {n}") for n in (2, 1, 4)]
        self._sizes = list(_SIZES)
        self._dtypes = [f"group.{name}" for name, kind in kinds.items() if kind == "optstate.Dtype"]
        numbers = {f"group.{n}": kind for n, kind in kinds.items() if kind in ("long", "double")}
        self._tests += [(f"{option} != 0", f"{option} == 0") for option in numbers]
        self._tests.append(("param.shape[index] == 1", "param.shape[index] != 1"))
        for option in (option for option, kind in numbers.items() if kind == "long"):
            self._sizes += [
                option,
                f"min({option}, min(param.shape))",
                f"ceil(param.numel / {option})",
            ]
            self._tests.append(
                (f"param.shape[index] <= {option}", f"param.shape[index] > {option}")
            )
            self._tests.append((f"param.ndim < {option}", f"param.ndim >= {option}"))
        self._tests += [
            (
                f"param.ndim > 1 and param.shape[-2] {sign} param.shape[-1]",
                f"param.ndim <= 1 or param.shape[-2] {other} param.shape[-1]",
            )
            for sign, other in ((">=", "<"), (">", "<="))
        ]

    def condition(self, observed: Observed) -> str | None:
        """For samples of True and False: up to three tests, joined."""
        observed = _distinct(observed)
        tests = [test for pair in self._tests for test in pair]
        holds = {
            test: frozenset(i for i, result in enumerate(results) if result is True)
            for test in tests
            if ... not in (results := [_value(test, scope) for scope, _ in observed])
        }
        tests = list(holds)
        wanted = frozenset(i for i, (_, found) in enumerate(observed) if found)
        needed = [
            test for test in tests if holds[test] >= wanted and len(holds[test]) < len(observed)
        ]
        enough = [test for test in tests if holds[test] and holds[test] <= wanted]
        for count in (1, 2, 3):
            for chosen in itertools.combinations(needed[:24], count):
                if frozenset.intersection(*map(holds.__getitem__, chosen)) == wanted:
                    return " and ".join(f"({test})" if " or " in test else test for test in chosen)
            for chosen in itertools.combinations(enough[:24], count):
                if frozenset.union(*map(holds.__getitem__, chosen)) == wanted:
                    return " or ".join(chosen)
        for base in needed[:24]:
            enough = [test for test in tests if frozenset() < holds[test] & holds[base] <= wanted]
            for one, other in itertools.combinations(enough[:24], 2):
                if (holds[one] | holds[other]) & holds[base] == wanted and " or " not in base:
                    return f"{base} and ({one} or {other})"
        return None

    def dtype(self, observed: Observed) -> str | None:
        """If an option gives it."""
        for option in self._dtypes:
            if all((_value(option, scope) or scope["dtype"]) == found for scope, found in observed):
                return f"param.dtype if {option} is None else {option}"
        return None

    def size(self, observed: Observed) -> str | None:
        # One parameter alone does not show that a size is constant.
        constant = observed[0][1]
        is_likely = constant <= 1 or len({str(scope["param"]) for scope, _ in observed}) > 1
        sizes = [str(constant), *self._sizes] if is_likely else [*self._sizes, str(constant)]
        return next((size for size in sizes if _explains(size, observed)), None)

    def _plain_shape(self, observed: Observed, may_be_open: bool) -> str | None:
        ranks = {len(found) for _, found in observed}
        if ranks == {0}:
            return "[]"
        if whole := next((shape for shape in _SHAPES if _explains(shape, observed)), None):
            return whole
        if len(ranks) > 1:
            return "any" if may_be_open else None
        sizes = [
            self.size([(scope, found[i]) for scope, found in observed]) for i in range(ranks.pop())
        ]
        if None in sizes and not may_be_open:
            return None
        return f"[{', '.join(size or '_' for size in sizes)}]"

    def _splits(self, observed: Observed) -> Iterator[tuple[str, Observed, Observed]]:
        for test in (test for pair in self._tests for test in pair):
            results = [_value(test, scope) for scope, _ in observed]
            marks = [result is True for result in results]
            if any(marks) and not all(marks) and ... not in results:
                yield (
                    test,
                    list(itertools.compress(observed, marks)),
                    [pair for pair, mark in zip(observed, marks, strict=True) if not mark],
                )

    def shape(self, observed: Observed, branches: int = 4) -> str:
        """Where it finds no rule, the result has `any` or `_`."""
        observed = _distinct(observed)
        if plain := self._plain_shape(observed, may_be_open=False):
            return plain
        # The test that settles most samples goes first, and the parameter's own shape before all.
        settled = [
            (shape == "param.shape", len(inside), shape, test, outside)
            for test, inside, outside in (self._splits(observed) if branches else ())
            if (shape := self._plain_shape(inside, may_be_open=False))
        ]
        if not settled:
            return str(self._plain_shape(observed, may_be_open=True))
        *_, shape, test, outside = max(settled, key=lambda choice: choice[:2])
        first = f"({shape})" if " if " in shape else shape
        return f"{first} if {test} else {self.shape(outside, branches - 1)}"
