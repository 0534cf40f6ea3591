"""Writes the inputs of meaning_test.cpp: random schemas whose rules always have a value, and edits.

usage: evolving_schemas.py FOLDER SEED [COUNT]
"""

import copy
import random
import shutil
import sys
from pathlib import Path

TENSOR = "optstate.Tensor"
OPTIONS = {
    "on": ("bool", ["true", "false"]),
    "size": ("long", ["2", "3"]),
    "rate": ("double", ["0.5", "2"]),
    "mode": ("Mode", ["one", "two"]),
    "kind": ("optstate.Dtype", ["null", "float16"]),
}
TESTS = ["group.on", "not group.on", "param.ndim > 1", "param.ndim > 0", "'e' in param.name"]
TESTS += [
    "group.mode == 'the one'",
    "group.size > 2 and param.numel > 3",
    "group.on or group.size < 3",
]
SIZES = [
    "group.size",
    "param.ndim",
    "sum(param.shape)",
    "round(group.rate)",
    "int(log2(param.numel))",
]
SHAPES = ["[]", "[{size}] * 2", "param.shape[1:] + [{size}]", "merged(param.shape, {size})"]
SHAPES += ["[{size}] | param.shape", "[1] if {test} else [{size}] | []"]
DTYPES = ["float64", "int64 | param.dtype", "param.dtype if group.kind is None else group.kind"]


class Maker:
    def __init__(self, rng):
        self.rng = rng
        self.count = 0

    def rule(self, forms, in_list=False):
        pick = self.rng.choice
        size = pick(SIZES + ["index", "index + 1"] * in_list)
        return pick(forms).format(size=size, test=pick(TESTS + ["index > 0"] * 3 * in_list))

    def attributes(self, kind, name, earlier):
        """Each that the field could have, with a fresh value."""
        is_list = kind.startswith("[")
        wires = [f"{name}.x", f"box[{name}]", f"pair_{name}[0]", f"deep_{name}[0][{name}]"]
        found = {
            "when": self.rule(["{test}"]),
            "wire": self.rng.choice(wires + [name + "_{index}"] * 3 * is_list),
        }
        found |= {self.rng.choice(["optional", "backfill", "nullable"]): None}
        if is_list:
            found |= {"length": self.rule(["{size}"]), "item_when": self.rule(["{test}"], True)}
            found |= {"null_items": self.rng.choice(["None", "[]"])}
        if TENSOR in kind:
            plain = [f["name"] for f in earlier if f["type"] == TENSOR and not f["attributes"]]
            found |= {"dtype": self.rule(DTYPES)}
            if plain and self.rng.random() < 0.4:
                return found | {"init": f"group.rate * {self.rng.choice(plain)} + 1"}
            found |= {
                "shape": self.rule(SHAPES, is_list),
                "init": self.rule(["{size}", "2 * eye"], is_list),
            }
        if "long" in kind:
            found |= {"init": self.rule(["{size}"], is_list), "counter": None, "form": "tensor"}
        return found

    def field(self, earlier, may_nest):
        self.count += 1
        name = f"f{self.count}"
        kind = self.rng.choice(
            [TENSOR] * 3 + ["long", "double", "Mode", "optstate.Dtype"] + ["Part"] * may_nest
        )
        kind = f"[{kind}]" if self.rng.random() < 0.35 else kind
        chance = self.rng.choice([0, 0.3, 0.6])
        kept = {
            k: v
            for k, v in self.attributes(kind, name, earlier).items()
            if k == "length" or self.rng.random() < chance
        }
        if "optional" in kept:
            kept.pop("init", None)
        if "{" in kept.get("wire", ""):
            kept.pop("nullable", None)
        return {"name": name, "type": kind, "default": None, "attributes": kept}

    def schema(self):
        tables = {"Group": [], "Part": [], "State": []}
        for name, (kind, defaults) in OPTIONS.items():
            tables["Group"].append(
                {"name": name, "type": kind, "default": self.rng.choice(defaults), "attributes": {}}
            )
        tables["Group"].append(
            {
                "name": "steps",
                "type": "[double]",
                "default": None,
                "attributes": {"default": "[1, 2.5]"},
            }
        )
        for table, count in (("Part", 2), ("State", 6)):
            for _ in range(count):
                tables[table].append(self.field(tables[table], table == "State"))
        return tables

    def edit(self, tables):
        table = self.rng.choice(["Group", "Part", "State", "State", "State"])
        fields = tables[table]
        field = self.rng.choice(fields)
        attributes = field["attributes"]
        action = self.rng.choice(
            ["add", "add", "remove", "deprecate", "rename", "drop", "set", "set"]
        )
        if table == "Group":
            fields.append(
                {
                    "name": "more",
                    "type": "double",
                    "default": self.rng.choice([None, "1"]),
                    "attributes": {},
                }
            )
        elif action == "add":
            fields.append(self.field(fields, table == "State"))
        elif action == "remove" and len(fields) > 1:
            fields.remove(field)
        elif action == "deprecate":
            attributes["deprecated"] = None
        elif action == "rename":
            attributes |= {
                "was": attributes.get("wire", field["name"]),
                "wire": field["name"] + "_new",
            }
        elif action == "drop" and attributes:
            del attributes[self.rng.choice(list(attributes))]
        else:
            others = self.attributes(field["type"], field["name"], fields[: fields.index(field)])
            attributes.update([self.rng.choice(list(others.items()))])


def text_of(tables):
    text = 'include "optstate.fbs";\nenum Mode : byte { one (wire: "the one"), two }\n'
    text += 'table Evolving (optimizer: "evolving") { group: Group; state: State; }\n'
    for name, fields in tables.items():
        text += f"table {name} {{\n"
        for field in fields:
            listed = ", ".join(
                k if v is None else f'{k}: "{v}"' for k, v in field["attributes"].items()
            )
            default = f" = {field['default']}" if field["default"] else ""
            text += f"  {field['name']}: {field['type']}{default}{listed and f' ({listed})'};\n"
        text += "}\n"
    return text


def main(folder, seed, count=30):
    maker = Maker(random.Random(seed))
    shutil.rmtree(Path(folder, "evolving"), ignore_errors=True)
    for number in range(int(count)):
        place = Path(folder, "evolving", str(number))
        place.mkdir(parents=True)
        tables = maker.schema()
        (place / "base.fbs").write_text(text_of(tables))
        for edit in range(12):
            edited = copy.deepcopy(tables)
            for _ in range(1 + edit // 8):
                maker.edit(edited)
            (place / f"{edit}.fbs").write_text(text_of(edited))


if __name__ == "__main__":
    main(*sys.argv[1:])
