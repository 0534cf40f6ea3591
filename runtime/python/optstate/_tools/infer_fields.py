"""A schema's tables, as text, from samples of an optimizer's options and state."""

import json
import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .infer_probes import HINTS
from .infer_rules import RuleFinder, Scope

_TAKEN = {
    "param",
    "params",
    "group",
    "global",
    "index",
    "any",
    "inf",
    "nan",
    "true",
    "false",
    "extra",
}
_REAL_OPTIONS = re.compile("lr|decay|momentum|eps|dampening|alpha|beta|gamma|scale|clip|threshold")


@dataclass
class Field:
    name: str
    type: str
    default: str = ""
    attributes: list[str] = field(default_factory=list)
    comment: str = ""

    def __str__(self) -> str:
        head = f"  {self.name}: {self.type}{self.default and f' = {self.default}'}"
        listed = ", ".join(self.attributes)
        if len(head + listed) > 96:
            listed = "\n    " + ",\n    ".join(self.attributes)
        comment = self.comment and f"  /// {self.comment}\n"
        return f"{comment}{head}{listed and f' ({listed})'};\n"


@dataclass
class Table:
    name: str
    fields: list[Field] = field(default_factory=list)
    is_open: bool = False

    def add(self, key: str, kind: str, default: str = "", name: str = "") -> Field:
        """`key` is PyTorch's, and need not be a name."""
        name = re.sub(r"\W+", "_", name or key, flags=re.ASCII).strip("_")
        name = (
            name
            if name[:1].isalpha() and name not in (self.name, "None", "True", "False")
            else f"field_{name}"
        )
        while keyword.iskeyword(name) or name in _TAKEN or any(f.name == name for f in self.fields):
            name += "_"
        self.fields.append(
            Field(name, kind, default, [] if name == key else [f"wire: {quoted(key)}"])
        )
        return self.fields[-1]

    def __str__(self) -> str:
        return (
            f"table {self.name}{' (open)' * self.is_open} {{\n{''.join(map(str, self.fields))}}}\n"
        )


def quoted(text: str) -> str:
    return json.dumps(text)


def is_declarable(key: object) -> bool:
    """A `wire` name gives brackets and a leading star another meaning."""
    return isinstance(key, str) and key.isprintable() and bool(re.fullmatch(r"[^*@\[][^\[]*", key))


def _scalar_type(values: Iterable[Any]) -> str:
    kinds = {type(value) for value in values if value is not None}
    is_small = all(abs(value) < 2**53 for value in values if type(value) is int)
    types: list[tuple[set[type], str]] = [
        ({bool}, "bool"),
        ({int}, "long"),
        ({int, float}, "double"),
        ({str}, "string"),
    ]
    return next(
        (name for allowed, name in types if kinds and kinds <= allowed and is_small), "optstate.Any"
    )


def _option(table: Table, key: str, values: list[Any], annotation: str, name: str = "") -> Field:
    """The first of the values is the default."""
    kind, first = _scalar_type(values), values[0]
    is_real = "float" in annotation or (
        "int" not in annotation and (first == 0 or _REAL_OPTIONS.search(key))
    )
    if kind == "long" and is_real:
        kind = "double"
    if key in HINTS and all(value is None for value in values):
        kind = "bool"
    default = (
        "null" if first is None else quoted(first) if kind == "string" else repr(first).lower()
    )
    is_usable = kind != "optstate.Any" and (
        kind != "string" or (first and first.isascii() and first.isprintable())
    )
    option = table.add(key, kind, default if is_usable else "", name)
    may_be_none = None in values if kind != "optstate.Any" else False
    if (
        (may_be_none or re.search("None|Optional", annotation))
        and kind != "optstate.Any"
        and option.default != "null"
    ):
        option.attributes.append("nullable")
    if key in HINTS and option.default:
        option.attributes.append("hint")
    return option


def group_table(
    first: Sequence[Mapping[str, Any]],
    later: Sequence[Mapping[str, Any]],
    annotations: Mapping[str, str],
) -> Table:
    """`first` has each group's options before any step."""
    table = Table("Group")
    everyone = [*first, *later]
    keys = dict.fromkeys(key for options in everyone for key in options)
    for key in (key for key in keys if is_declarable(key) and key not in ("params", "param_names")):
        values = [options[key] for options in everyone if key in options]
        if len(values) < len(everyone):
            added = table.add(key, _scalar_type(values))
            added.attributes += ["optional", *["nullable"] * any(value is None for value in values)]
            added.comment = "Not every group has this from the start."
        elif (
            {type(value) for value in values} == {tuple}
            and len(set(map(len, values))) == 1
            and all(
                _scalar_type(items) in ("long", "double") for items in zip(*values, strict=True)
            )
            and values[0]
        ):
            for i, items in enumerate(zip(*values, strict=True)):
                _option(
                    table,
                    f"{key}[{i}]",
                    list(items),
                    "float" if key == "betas" else "",
                    f"{'beta' if key == 'betas' else key}{i + 1}",
                )
        else:
            _option(table, key, values, annotations.get(key, ""))
    return table


class StateTables:
    """The table State, and one for each dict inside it."""

    def __init__(
        self, rules: RuleFinder, states: Sequence[tuple[Scope, Mapping[Any, Any]]]
    ) -> None:
        self._rules = rules
        self.tables: list[Table] = []
        self._add_table("State", states, depth=0)

    def _add_table(
        self, name: str, states: Sequence[tuple[Scope, Mapping[Any, Any]]], depth: int
    ) -> None:
        keys = dict.fromkeys(key for _, state in states for key in state)
        table = Table(name, is_open=not all(map(is_declarable, keys)))
        self.tables.append(table)
        for key in filter(is_declarable, keys):
            held = [(scope, state[key]) for scope, state in states if key in state]
            added = table.add(key, "optstate.Any")
            if len(held) < len(states):
                when = self._rules.condition([(scope, key in state) for scope, state in states])
                added.attributes.append(f"when: {quoted(when)}" if when else "optional")
                added.comment = "" if when else "No rule was found for when this exists."
            present = [(scope, value) for scope, value in held if value is not None]
            self._describe(
                added,
                present,
                f"{name}{added.name.title().replace('_', '')}{len(self.tables)}",
                depth,
            )
            if len(present) < len(held) and added.type != "optstate.Any":
                added.attributes.append("nullable")

    def _describe(
        self, added: Field, held: Sequence[tuple[Scope, Any]], inner_name: str, depth: int
    ) -> None:
        values = [value for _, value in held]
        kinds = set(map(type, values))
        is_count = bool(re.search("step|count|iter", added.name))
        if values and all(isinstance(value, Tensor) for value in values):
            if added.name == "step" and all(
                v.ndim == 0 and v.is_floating_point() and v.item() in range(1 << 24) for v in values
            ):
                added.type = "long"
                added.attributes += ["counter", 'form: "tensor"']
            else:
                self._describe_tensors(added, held, "optstate.Tensor")
        elif (
            kinds == {list}
            and any(values)
            and all(isinstance(t, Tensor) for v in values for t in v)
        ):
            if length := self._rules.size([(scope, len(value)) for scope, value in held]):
                added.attributes.append(f"length: {quoted(length)}")
            items = [
                ({**scope, "index": i}, t) for scope, value in held for i, t in enumerate(value)
            ]
            self._describe_tensors(added, items, "[optstate.Tensor]")
        elif (
            kinds == {dict}
            and depth < 3
            and any(values)
            and all(isinstance(key, str | int) for value in values for key in value)
        ):
            added.type = inner_name
            self._add_table(inner_name, held, depth + 1)
        else:
            added.type = _scalar_type(values)
            added.attributes += ["counter"] * (
                added.type == "long" and is_count and min(values) >= 0
            )
            if added.type == "optstate.Any":
                added.comment = "Its values fit no one type, so they go unchecked."

    def _describe_tensors(
        self, added: Field, held: Sequence[tuple[Scope, Tensor]], kind: str
    ) -> None:
        added.type = kind
        bare = [
            ({k: v for k, v in scope.items() if k != "dtype"}, list(t.shape)) for scope, t in held
        ]
        if (shape := self._rules.shape(bare)) != "param.shape":
            added.attributes.append(f"shape: {quoted(shape)}")
        if re.search(r"\b(any|_)\b", shape):
            added.comment = "No rule was found for all of its shape."
        own = dict.fromkeys(
            str(t.dtype).removeprefix("torch.") for s, t in held if t.dtype != s["dtype"]
        )
        # PyTorch's load_state_dict() casts a float to its parameter's dtype.
        follows = any(t.dtype == scope["dtype"] or t.is_floating_point() for scope, t in held)
        if own:
            added.attributes.append(
                f"dtype: {quoted(' | '.join([*own, *['param.dtype'] * follows]))}"
            )
        added.attributes += ["sparse"] * any(t.is_sparse for _, t in held)
