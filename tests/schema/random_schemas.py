"""Writes the inputs of differential_test.cpp: random schemas, and Python's own arithmetic.

usage: random_schemas.py FOLDER SEED
"""

import itertools
import math
import random
import struct
import sys
from pathlib import Path

COUNT = 8
EDGE_INTEGERS = [0, 1, -1, 2, -7, 3, 2**53 + 1, -(2**53) - 1, 2**62, 2**63 - 1, -(2**63)]
EDGE_REALS = [
    0.0,
    -0.0,
    0.1,
    1.0,
    -2.5,
    1.5,
    2.0**53,
    2.0**63,
    -(2.0**63),
    1e308,
    math.inf,
    math.nan,
]
OPERATIONS = [f"L {op} R" for op in ("+", "-", "*", "/", "//", "%", "<", ">=", "==", "!=")]
OPERATIONS += ["min(L, R)", "max(L, R)", "-L", "abs(L)", "floor(L)", "ceil(L)", "L ** R", "sqrt(L)"]
OPERATIONS += ["int(L)", "round(L)", "log2(L)"]
TYPES = {"bool": "bool", "int": "long", "real": "double", "string": "string", "enum": "Mode"}
TYPES |= {"tensor": "optstate.Tensor", "any": "optstate.Any", "dtype": "optstate.Dtype"}
DEFAULTS = {
    "bool": "true",
    "int": "2",
    "real": "0.5",
    "string": '"one"',
    "enum": "two",
    "dtype": "float64",
}


class Expressions:
    """Makes well-typed expressions over `names`, a list of (text, type)."""

    def __init__(self, rng, names):
        self.rng = rng
        self.names = names

    def named(self, kind):
        return [text for text, own in self.names if own == kind]

    def leaf(self, kind):
        tensors = self.named("tensor")
        literals = {
            "bool": ["True", "False"],
            "int": ["0", "1", "2", "3", "-1", "block"] * 3 + ["9223372036854775807"],
            "real": ["0.5", "2.0", "-1.5", "1e300", "inf", "nan"],
            "string": ["'one'", "'two'", "label"],
            "shape": ["[]", "[2]"],
            "dtype": ["float32", "float64", "uint8"],
        }[kind]
        names = self.named(kind) + (self.named("enum") if kind == "string" else [])
        members = {"int": ["ndim", "numel"], "shape": ["shape"], "dtype": ["dtype"]}.get(kind, [])
        names += [f"{tensor}.{member}" for tensor in tensors for member in members]
        names += [f"len({name})" for name in self.named("list") if kind == "int"]
        lists = [
            (name, own)
            for name, own in self.names
            if own == f"[{kind}]" or (own == "[tensor]" and members)
        ]
        for name, own in lists:
            item = f"{name}[{self.rng.choice(['0', '-1', *self.named('int')])}]"
            names.append(f"{item}.{members[0]}" if own == "[tensor]" else item)
        if self.named("any") and self.rng.random() < 0.06:
            return self.rng.choice(self.named("any"))
        return self.rng.choice(names if names and self.rng.random() < 0.65 else literals)

    def make(self, kind, depth=3):
        if depth == 0 or self.rng.random() < 0.2:
            return self.leaf(kind)
        forms = {
            "bool": [
                *("({real} < {real})", "({int} <= {real} < {int})", "({int} == {real})"),
                *("({int} > {int})", "({shape} == {shape})", "({dtype} != {dtype})"),
                *("({string} == {string})", "({bool} and {bool})", "({bool} or {bool})"),
                *("(not {bool})", "({name} is None)", "({int} in (1, {int}))"),
                *(
                    "({string} in {string})",
                    "({int} in {shape}[:])",
                    "({string}).endswith({string})",
                ),
            ],
            "int": [
                *("({int} + {int})", "({int} - {int})", "({int} * {int})", "({int} // {int})"),
                *("({int} % {int})", "min({int}, {int})", "max({int}, {int}, 1)", "abs({int})"),
                *("ceil({real})", "floor({real})", "len({shape})", "{shape}[{int}]", "(-{int})"),
                *("prod({shape})", "min({shape})", "max({shape})", "(({int}) ** abs({int} % 3))"),
                *("sum({shape})", "argmax({shape})", "int({real})", "int({bool})", "round({real})"),
            ],
            "real": [
                *("({real} + {int})", "({real} * {real})", "({int} / {int})", "({real} // {real})"),
                *("({real} % {int})", "min({real}, {int})", "abs({real})", "{int}"),
                *("sqrt({real})", "log2({real})", "(({real}) ** ({real}))"),
            ],
            "shape": [
                "[{int} % 4, *{shape}]",
                "{shape}[{int}:]",
                "{shape}[:{int}]",
                "([1] + {shape})",
                "({shape} * ({int} % 2))",
                "({int} % 3 * [2])",
                "merged({shape}, {int})",
            ],
            "dtype": ["real({dtype})"],
            "string": [],
        }[kind] + [f"({{{kind}}} if {{bool}} else {{{kind}}})"]
        form = self.rng.choice(forms)
        for part in ("bool", "int", "real", "string", "shape", "dtype", "name"):
            while f"{{{part}}}" in form:
                names = [text for text, _ in self.names] or ["block"]
                filling = self.rng.choice(names) if part == "name" else self.make(part, depth - 1)
                form = form.replace(f"{{{part}}}", filling, 1)
        return form

    def fill(self):
        number = f"{self.make('int', 1)} % 9"
        tensor = self.rng.choice(["eye", *(t for t in self.named("tensor") if "." not in t)])
        forms = [
            f"({number}) * {tensor} + 1",
            f"max(-{tensor}, eye) if {self.make('bool', 1)} else 2",
        ]
        return self.rng.choice([number, number, f"sqrt(abs({tensor})) / 2", *forms])

    def shape_rule(self):
        """It may not compute with a field that is declared nullable."""
        nullable = self.named("nullable")
        sure = [(text, kind) for text, kind in self.names if not text.startswith(tuple(nullable))]
        return Expressions(self.rng, sure).pattern("shape")

    def pattern(self, kind):
        one = self.make(kind, 2)
        wildcard = "[_, 2]" if kind == "shape" else "any"
        forms = [one, one, f"{one} | {self.make(kind, 1)}", f"{one} | any"]
        return self.rng.choice([*forms, f"{one} if {self.make('bool', 1)} else {wildcard}"])


def random_field(rng, name, kind, names, is_state, density):
    """The field's line, and what later rules can read of it."""
    in_list = is_state and kind != "any" and rng.random() < 0.2
    is_map = in_list and rng.random() < 0.3
    own = [(name, "list" if in_list else kind)]
    if kind == "Inner" and not in_list:
        own = [(name, "table"), (f"{name}.count", "int"), (f"{name}.part", "tensor")]
    own += [(name, f"[{kind}]")] * (in_list and not is_map)
    rules = Expressions(rng, names)
    of_item = Expressions(rng, names + [("index", "int")] * (in_list and not is_map))
    is_scalar = kind in DEFAULTS and not in_list
    default = DEFAULTS[kind] if is_scalar and (not is_state or rng.random() < 0.3) else None
    optional = default is None and rng.random() < 0.15
    attributes = ["optional"] * optional + ['keys: "int"'] * is_map
    attributes += ["nullable"] * (rng.random() < 0.15)
    own += [(name, "nullable")] * ("nullable" in attributes)
    attributes += ["counter"] * (kind == "int" and rng.random() < 0.4)
    attributes += ['null_items: "None"'] * (in_list and rng.random() < 0.2)

    def maybe(chance, attribute, make):
        if rng.random() < chance * density:
            attributes.append(f'{attribute}: "{make()}"')

    maybe(0.4 * is_state, "when", lambda: rules.make("bool"))
    maybe(
        0.3,
        "check",
        lambda: Expressions(rng, names + own).make("bool") + " or block > 2" * (rng.random() < 0.8),
    )
    maybe(0.7 * (in_list and not is_map), "length", lambda: f"{rules.make('int', 2)} % 3")
    maybe(0.4 * (in_list and not is_map), "item_when", lambda: of_item.make("bool", 2))
    if in_list and not is_map and "nullable" not in attributes and rng.random() < 0.3:
        attributes.append(f'wire: "{name}_{{index}}"')
    if kind == "tensor":
        maybe(0.5, "shape", of_item.shape_rule)
        maybe(0.4, "dtype", lambda: of_item.pattern("dtype"))
    if kind in ("bool", "int", "real", "string", "dtype", "tensor") and is_state and not optional:
        maybe(0.5, "init", lambda: of_item.fill() if kind == "tensor" else of_item.make(kind))
    spelt = f"[{TYPES.get(kind, kind)}]" if in_list else TYPES.get(kind, kind)
    listed = f" ({', '.join(attributes)})" if attributes else ""
    return f"  {name}: {spelt}{f' = {default}' if default else ''}{listed};\n", own


def random_table(rng, name, kinds, names, is_state, density):
    text = ""
    own = []
    for number, kind in enumerate(kinds):
        line, readable = random_field(rng, f"f{number}", kind, names + own, is_state, density)
        text += line
        own += readable
    if is_state:
        condition = Expressions(rng, names + own).make("bool")
        text += f'  either: optstate.Tensor (wire: "shared", when: "{condition}");\n'
        text += '  other: long (wire: "shared");\n'
    return f"table {name} {{\n{text}}}\n", own


def random_schema(rng, number):
    density = 1 if number % 2 else 0.15  # With many rules, hardly any state is valid.
    wide, readable = random_table(rng, "Global", ["int", "real"], [], False, density)
    names = [(f"global.{text}", kind) for text, kind in readable]
    group, readable = random_table(rng, "Group", [*DEFAULTS, "int", "any"], names, False, density)
    names += [(f"group.{text}", kind) for text, kind in readable]
    names += [("param", "tensor")] * 2 + [("params.numel", "int"), ("param.name", "string")]
    kinds = rng.choices([*TYPES, "tensor", "tensor", "Inner"], k=6)
    check = f', check: "{Expressions(rng, names).make("bool", 1)} or param.ndim > 0"' * (
        number % 4 == 1
    )
    inner = Expressions(rng, names + [("count", "int")])
    return f"""
namespace random{number};
enum Mode : byte {{ one, two }}
table Random (optimizer: "random{number}"{check}) {{
  group: Group; state: State; global: Global; block: long = 3; label: string = "one";
}}
table Inner (open) {{
  count: long (counter);
  part: optstate.Tensor (when: "{inner.make("bool")}", shape: "{inner.shape_rule()}");
}}
{wide}{group}{random_table(rng, "State", kinds, names, True, density)[0]}"""


def token(number):
    if isinstance(number, float):
        return f"real {struct.unpack('q', struct.pack('d', number))[0]}"
    return f"{'bool' if isinstance(number, bool) else 'int'} {int(number)}"


def python_result(operation, left, right):
    is_whole_power = "**" in operation and isinstance(left, int) and isinstance(right, int)
    if is_whole_power and (right < 0 or (right > 64 and abs(left) > 1)):
        return "undefined 0"  # A rule's type cannot depend on a value; the other overflows.
    try:
        result = eval(operation, {**vars(math), "L": left, "R": right})
    except (ArithmeticError, ValueError):
        return "undefined 0"
    if isinstance(result, complex):
        return "undefined 0"
    return (
        token(result) if isinstance(result, float) or -(2**63) <= result < 2**63 else "undefined 0"
    )


def edges():
    """A table of rules for each pair of operand types, and Python's results at their edges."""
    tables = ""
    operands = {"Integers": "ab", "Reals": "xy", "Mixed": "ay", "Reversed": "xb", "Untyped": "pq"}
    for table, (left, right) in operands.items():
        tables += f"table {table} {{\n"
        for number, operation in enumerate(OPERATIONS):
            rule = operation.replace("L", f"group.{left}").replace("R", f"group.{right}")
            kind = "bool" if any(sign in operation for sign in "<>=") else "double"
            tables += f'  f{number}: {kind} (init: "{rule}");\n'
        tables += "}\n"
    chain = " + ".join(["group.a"] * 120)  # Deeper than a compiler nests its brackets, if doubled.
    schema = f"""
namespace edges;
table Edges (optimizer: "edges") {{ group: Group; state: State; }}
table Group {{ a: long; b: long; x: double; y: double; p: optstate.Any; q: optstate.Any; }}
{tables}table State {{
  integers: Integers; reals: Reals; mixed: Mixed; reversed: Reversed; untyped: Untyped;
  deep: long (init: "{chain}");
}}"""
    lines = [
        f"{slot} {token(left)} {token(right)} {python_result(operation, left, right)}\n"
        for left, right in itertools.product(EDGE_INTEGERS + EDGE_REALS, repeat=2)
        for slot, operation in enumerate(OPERATIONS)
    ]
    return schema, "".join(lines)


def main(folder, seed):
    rng = random.Random(seed)
    schema, results = edges()
    schemas = "".join(random_schema(rng, number) for number in range(COUNT))
    Path(folder, "random.fbs").write_text(f'include "optstate.fbs";\n{schemas}{schema}\n')
    Path(folder, "python_results.txt").write_text(results)


if __name__ == "__main__":
    main(*sys.argv[1:])
