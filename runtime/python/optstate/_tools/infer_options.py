"""The table Group, from samples of an optimizer's options."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from .infer_fields import Field, Table, is_declarable, quoted, scalar_type
from .infer_probes import HINTS

_REAL_OPTIONS = re.compile("lr|decay|momentum|eps|dampening|alpha|beta|gamma|scale|clip|threshold")
Options = Mapping[str, Any]


def _option(table: Table, key: str, values: list[Any], annotation: str, name: str = "") -> Field:
    """The first of the values is the default."""
    kind, first = scalar_type(values), values[0]
    is_real = "float" in annotation or (
        "int" not in annotation and (first == 0 or _REAL_OPTIONS.search(key))
    )
    if kind == "long" and is_real:
        kind = "double"
    if key in HINTS and all(value is None for value in values):
        kind = "bool"
    if "dtype" in annotation and all(value is None for value in values):
        kind = "optstate.Dtype"
    default = (
        "null"
        if first is None
        else quoted(first)
        if kind == "string"
        else repr(first).lower().removeprefix("torch.")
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


def _are_numbers(values: Sequence[Any]) -> bool:
    return scalar_type(values) in ("long", "double") and None not in values


def _are_tuples_of_numbers(values: Sequence[Any]) -> bool:
    """Of one length, at any depth."""
    if {type(value) for value in values} != {tuple} or len(set(map(len, values))) != 1:
        return False
    columns = list(zip(*values, strict=True))
    return bool(columns) and all(_are_numbers(c) or _are_tuples_of_numbers(c) for c in columns)


def _tuple_items(table: Table, key: str, name: str, values: Sequence[Any]) -> None:
    for i, items in enumerate(zip(*values, strict=True)):
        if _are_numbers(items):
            _option(table, f"{key}[{i}]", list(items), "float" * (name == "beta"), f"{name}{i + 1}")
        else:
            _tuple_items(table, f"{key}[{i}]", f"{name}{i + 1}_", items)


def _list(tables: list[Table], key: str, values: Sequence[Any]) -> bool:
    items = [item for value in values for item in value] if set(map(type, values)) == {list} else []
    kind = scalar_type(items)
    if _are_tuples_of_numbers(items) and all(_are_numbers(item) for item in items):
        tables.append(Table(f"Item{len(tables)}"))
        _tuple_items(tables[-1], "", "item", items)
        kind = tables[-1].name
    elif not _are_numbers(items):
        return False
    tables[0].add(key, f"[{kind}]").attributes.append(f"default: {quoted(repr(values[0]))}")
    return True


def _condition(key: str, group: Table, everyone: Sequence[Options]) -> str | None:
    """A flag that says which groups have the key."""
    for flag in (option.name for option in group.fields if option.type == "bool"):
        for prefix, wanted in (("", True), ("not ", False)):
            if all(
                (each.get(flag) is wanted) == (key in each) and flag in each for each in everyone
            ):
                return prefix + flag
    return None


def group_tables(
    first: Sequence[Options], later: Sequence[Options], annotations: Mapping[str, str]
) -> list[Table]:
    """Group, and a table for the items of each list of tuples. `first` is from before any step."""
    tables = [Table("Group")]
    group, everyone = tables[0], [*first, *later]
    keys = dict.fromkeys(key for options in everyone for key in options)
    for key in (key for key in keys if is_declarable(key) and key not in ("params", "param_names")):
        values = [options[key] for options in everyone if key in options]
        when = _condition(key, group, everyone) if len(values) < len(everyone) else ""
        count = len(group.fields)
        if when is None:
            added = group.add(key, scalar_type(values))
            added.attributes += ["optional", *["nullable"] * any(value is None for value in values)]
            added.comment = "Not every group has this from the start."
        elif _are_tuples_of_numbers(values):
            _tuple_items(group, key, "beta" if key == "betas" else key, values)
        elif not _list(tables, key, values):
            _option(group, key, values, annotations.get(key, ""))
        for added in group.fields[count:] if when else ():
            added.attributes.append(f"when: {quoted(str(when))}")
    return tables
