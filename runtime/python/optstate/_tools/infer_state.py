"""The table State, from samples of an optimizer's state."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .infer_fields import Field, Table, is_declarable, quoted, scalar_type
from .infer_rules import RuleFinder, Scope

States = Sequence[tuple[Scope, Mapping[Any, Any]]]


def _with_numbered_keys_as_lists(states: States) -> States:
    """Keys such as `sum_0` and `sum_1` are a list, if parameters differ in how many they have."""
    firsts = {
        key
        for _, state in states
        for key in state
        if is_declarable(key) and re.search(r"\D0$", key)
    }
    for stem in sorted(key[:-1] for key in firsts):
        gathered = []
        for scope, state in states:
            rest = dict(state)
            items: list[Tensor] = []
            while isinstance(rest.get(f"{stem}{len(items)}"), Tensor):
                items.append(rest.pop(f"{stem}{len(items)}"))
            gathered.append((scope, rest | {_Numbered(stem): items}))
        lengths = {len(state[_Numbered(stem)]) for _, state in gathered}
        is_whole = not any(
            re.fullmatch(re.escape(stem) + r"\d+", str(k)) for _, s in gathered for k in s
        )
        states = gathered if is_whole and len(lengths - {0}) > 1 else states
    return states


@dataclass(frozen=True)
class _Numbered:
    stem: str


def _are_tuples_of_text(values: Sequence[Any]) -> bool:
    def form(item: object) -> type | None:
        is_list = type(item) is list and all(type(each) is str for each in item)
        return type(item) if is_list or type(item) is str else None

    forms = {tuple(map(form, value)) if type(value) is tuple else () for value in values}
    return len(forms) == 1 and all(each and None not in each for each in forms)


def _is_gap(item: object) -> bool:
    return item is None or (type(item) is list and not item)


class StateTables:
    """The table State, and one for each dict inside it."""

    def __init__(self, rules: RuleFinder, states: States) -> None:
        self._rules = rules
        self.tables: list[Table] = []
        self._add_table("State", states, depth=0)

    def _add_table(self, name: str, states: States, depth: int) -> None:
        states = _with_numbered_keys_as_lists(states)
        keys = dict.fromkeys(key for _, state in states for key in state)
        declared = [key for key in keys if is_declarable(key) or isinstance(key, _Numbered)]
        table = Table(name, is_open=len(declared) < len(keys))
        self.tables.append(table)
        for key in declared:
            held = [(scope, state[key]) for scope, state in states if key in state]
            if _are_tuples_of_text([value for _, value in held]) and len(held) == len(states):
                for i, column in enumerate(zip(*(value for _, value in held), strict=True)):
                    table.add(f"{key}[{i}]", "string" if isinstance(column[0], str) else "[string]")
                continue
            is_numbered = isinstance(key, _Numbered)
            wire = key.stem + "{index}" if is_numbered else key
            added = table.add(wire, "optstate.Any", name=key.stem if is_numbered else "")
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
        elif kinds == {list} and {type(t) for v in values for t in v if not _is_gap(t)} == {Tensor}:
            self._describe_list(added, held)
        elif (
            kinds == {dict}
            and depth < 3
            and any(values)
            and all(isinstance(key, str | int) for value in values for key in value)
        ):
            added.type = inner_name
            self._add_table(inner_name, held, depth + 1)
        else:
            added.type = scalar_type(values)
            added.attributes += ["counter"] * (
                added.type == "long" and is_count and min(values) >= 0
            )
            if added.type == "optstate.Any":
                added.comment = "Its values fit no one type, so they go unchecked."

    def _describe_list(self, added: Field, held: Sequence[tuple[Scope, Any]]) -> None:
        if length := self._rules.size([(scope, len(value)) for scope, value in held]):
            added.attributes.append(f"length: {quoted(length)}")
        items = [({**scope, "index": i}, t) for scope, value in held for i, t in enumerate(value)]
        if gaps := {repr(item) for _, item in items if _is_gap(item)}:
            added.attributes.append(f"null_items: {quoted(max(gaps))}")
            when = self._rules.condition([(scope, not _is_gap(item)) for scope, item in items])
            added.attributes += [f"item_when: {quoted(when)}"] if when else []
            added.comment = "" if when else "No rule was found for which items exist."
        self._describe_tensors(
            added, [pair for pair in items if not _is_gap(pair[1])], "[optstate.Tensor]"
        )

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
        if own and (option := self._rules.dtype([(scope, t.dtype) for scope, t in held])):
            added.attributes.append(f"dtype: {quoted(option)}")
        elif own:
            added.attributes.append(
                f"dtype: {quoted(' | '.join([*own, *['param.dtype'] * follows]))}"
            )
        added.attributes += ["sparse"] * any(t.is_sparse for _, t in held)
