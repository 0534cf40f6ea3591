"""Writing a schema from what an optimizer does."""

import contextlib
import inspect
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch.optim import Optimizer

from .._api.schema import load_schema
from .._entries.global_generators import generators_kept
from .._results import Error, Problem
from .infer_fields import Table, is_declarable
from .infer_options import group_tables
from .infer_probes import Factory, Probe, Prober, Shape, changed_options
from .infer_rules import RuleFinder, scope_of
from .infer_state import StateTables

# No two sizes in a shape are equal, but for the squares. The large ones pass common thresholds.
_SHAPES: list[Shape] = [
    (6, 10),
    (14, 9),
    (12,),
    (5, 7, 3),
    (4, 6, 3, 2),
    (2, 7, 3, 5, 4),
    (),
    (8, 8),
    (1, 5),
    (1,),
    (140, 132),
    (300,),
]
_HELD_OUT: list[list[Shape]] = [
    [(11, 4), (3, 13), (17,), (2, 9, 4), (7, 3, 1, 1), (5, 1), (6, 3, 4, 2, 5), (130, 150)],
    [(15, 6), (4, 19), (23,), (6, 2, 5), (3, 8, 2, 4), (9, 9)],
    [(21, 7), (5, 16), (2,), (3, 4, 11), (10, 2, 3, 3)],
]
_DTYPES = (torch.float64, torch.bfloat16, torch.float16, torch.complex64)


def _annotations(optimizer: Optimizer) -> dict[str, str]:
    arguments = inspect.signature(type(optimizer).__init__).parameters
    return {name: str(argument.annotation) for name, argument in arguments.items()}


def _probes(prober: Prober, shapes: Sequence[Shape]) -> Iterator[Probe]:
    # Some state appears only after several steps, as Lookahead's does.
    alone = [
        probe
        for i, shape in enumerate(shapes)
        for probe in prober.probe([shape], 13 if i < 3 else 3)
    ]
    yield from alone
    usable = [
        tuple(probe.params[0].shape) for probe in alone if probe.params[0].numel() < 500
    ] or shapes[:4]
    together = prober.probe(usable[:6], 3)
    yield from together
    for dtype in _DTYPES:
        yield from prober.probe(usable[:4], 2, dtype)
    for probe in [*alone, *together][:1]:
        for changes in changed_options(probe.first_options[0], _annotations(probe.optimizer)):
            yield from prober.probe(usable[:6], 3, changes=changes) or prober.probe(
                usable[:2], 3, changes=changes
            )


def _unseen_keys(optimizer: Optimizer, state: Table) -> None:
    """State that only a late step creates shows in the class's source, if that is at hand."""
    known = str(state)
    for cls in type(optimizer).__mro__[: type(optimizer).__mro__.index(Optimizer)]:
        with contextlib.suppress(OSError, TypeError):
            assigned = re.findall(
                r"""(?<![.\w])\w*state(?:\[\w+\])?\[["'](\w+)["']\] *=[^=]""",
                inspect.getsource(cls).replace("self.state[", "state["),
            )
            for key in filter(is_declarable, dict.fromkeys(assigned)):
                numbered = key.rstrip("0123456789") + "{index}"
                if not re.search(rf'^  {key}:|wire: "({key}|{numbered})["\[]', known, re.MULTILINE):
                    added = state.add(key, "optstate.Any")
                    added.attributes.append("optional")
                    added.comment = "The source sets this, but no probe did."
                    known = str(state)


def _text(kind: str, probes: Sequence[Probe]) -> str:
    optimizer = probes[0].optimizer
    samples = [sample for probe in probes for sample in probe.samples]
    group, *tuples = group_tables(
        probes[0].first_options, [sample.options for sample in samples], _annotations(optimizer)
    )
    usable = {
        option.name: option.type
        for option in group.fields
        if option.type == "optstate.Dtype"
        and "optional" not in option.attributes
        or option.type in ("bool", "long", "double")
        and option.default not in ("", "null")
        and not {"nullable", "hint"} & set(option.attributes)
        and not any(attribute.startswith("when") for attribute in option.attributes)
    }
    wires = {
        option.name: re.findall(r'^wire: "(\w+)(?:\[(\d+)\])?"', "".join(option.attributes[:1]))
        or [(option.name, "")]
        for option in group.fields
    }
    usable = {
        name: kind_ for name, kind_ in usable.items() if wires[name][0][0] in samples[0].options
    }
    states = []
    for sample in (sample for sample in samples if sample.state):
        options = {}
        for name in usable:
            key, index = wires[name][0]
            options[name] = sample.options[key][int(index)] if index else sample.options[key]
        scope = scope_of(sample.param.shape, sample.everyone, options)
        states.append(({**scope, "dtype": sample.param.dtype}, sample.state))
    tables = StateTables(RuleFinder(usable), states).tables
    _unseen_keys(optimizer, tables[0])

    # As LBFGS does, it may keep all state under its first parameter.
    others = [sample for sample in samples if sample.position > 0]
    is_shared = bool(states and others) and not any(sample.state for sample in others)
    name = "".join(part.title() for part in re.split("[^a-z0-9]+", kind))
    name = name if name[0].isalpha() and name not in ("Group", "State", "Global") else f"My{name}"
    namespace = re.sub("[^a-z0-9]+", "_", kind if kind[0].isalpha() else f"my_{kind}")
    head = (
        f'include "optstate.fbs";\n\nnamespace {namespace};\n\n'
        f'table {name} (optimizer: "{kind}", version: 1{", ordered" * is_shared}) {{\n'
        f"  group: Group;\n  state: State{' (first_param_only)' * is_shared};\n}}\n"
    )
    return "\n".join([head, *map(str, [*tuples, group, *tables])])


def _refusal(text: str, probes: Sequence[Probe]) -> Error | None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "inferred.fbs").write_text(text, encoding="utf-8")
        schema = load_schema(Path(folder, "inferred.fbs"))
    try:
        for probe in probes:
            probe.validate(schema)
    except Error as error:
        return error
    return None


def infer_schema(factory: Factory, *, kind: str) -> str:
    """Returns the text of a .fbs file for the optimizer that `factory(params)` builds.

    It steps the optimizer on the CPU, on parameters of several ranks, sizes and dtypes, and with
    each option changed in turn. It then checks the schema on other parameters. Where it finds no
    rule it writes a loose one, with a comment. `kind` is the name that files will record.
    """
    if not re.fullmatch("[a-z0-9][a-z0-9_.-]*", kind):
        raise ValueError(f'kind is {kind!r}, expected a lower-case name such as "my_lion"')
    prober = Prober(factory)
    with generators_kept(), warnings.catch_warnings(), torch.device("cpu"):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        probes = list(_probes(prober, _SHAPES))
        if not probes:
            cause = f"the optimizer cannot step any probe: {prober.failure!r}"
            raise Error(
                f"cannot infer {kind}: {cause}", [Problem("unsupported", (), cause)]
            ) from prober.failure
        for shapes in _HELD_OUT:
            text = _text(kind, probes)
            probes += _probes(prober, shapes)
            if (refusal := _refusal(text, probes)) is None:
                return text
    assert refusal is not None
    raise Error(f"cannot infer {kind}: no schema held for new probes: {refusal}", refusal.problems)
