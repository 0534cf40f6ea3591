"""An inferred schema's tables and fields, as text."""

import json
import keyword
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

_TAKEN = {
    "param",
    "params",
    "group",
    "global",
    "index",
    "outer",
    "eye",
    "any",
    "inf",
    "nan",
    "true",
    "false",
    "extra",
}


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
    """A `wire` name gives brackets, braces and a leading star another meaning."""
    return (
        isinstance(key, str) and key.isprintable() and bool(re.fullmatch(r"[^*@\[{][^\[{]*", key))
    )


def scalar_type(values: Sequence[Any]) -> str:
    kinds = {type(value) for value in values if value is not None}
    is_small = all(abs(value) < 2**53 for value in values if type(value) is int)
    types: list[tuple[set[type], str]] = [
        ({bool}, "bool"),
        ({int}, "long"),
        ({int, float}, "double"),
        ({str}, "string"),
        ({torch.dtype}, "optstate.Dtype"),
    ]
    return next(
        (name for allowed, name in types if kinds and kinds <= allowed and is_small), "optstate.Any"
    )
