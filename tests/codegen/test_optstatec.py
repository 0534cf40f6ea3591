"""Run with OPTSTATE_UPDATE=1 to rewrite the golden files."""

import os
import re
from pathlib import Path

import pytest
from conftest import ROOT, optstatec, run

HERE = Path(__file__).parent
FACTORED = ROOT / "tests/schema/factored.fbs"


def assert_golden(text, name):
    if os.environ.get("OPTSTATE_UPDATE"):
        (HERE / name).write_text(text)
    assert text == (HERE / name).read_text()


def of_any_release(header):
    return re.sub(r"(OPTSTATE_RELEASE != )\d+", r"\1RELEASE", Path(header).read_text())


def test_the_sample_header_is_current():
    optstatec(FACTORED, "-o", "out")
    assert_golden(of_any_release("out/factored.hpp"), "factored.hpp.golden")


def test_every_error_is_reported_in_one_run(tmp_path):
    errors = optstatec("broken.fbs", "-o", tmp_path, cwd=HERE, status=1)
    assert_golden(errors, "broken.errors.golden")
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'include "optstate.fbs";\ntable A {\n  x double;\n}', "a.fbs:3:5: error: expecting: :"),
        (b'include "nope.fbs";', 'a.fbs:1:9: error: cannot find "nope.fbs"'),
        (b"table A { x: optstate.Tensor; }", 'add: include "optstate.fbs";'),
        ("table A {}".encode("utf-16"), "save the schema as UTF-8"),
        (b"", "a.fbs:1:1: error:"),
    ],
)
def test_unreadable_schemas(text, message):
    Path("a.fbs").write_bytes(text)
    assert message in optstatec("a.fbs", status=1)


@pytest.mark.parametrize("line_end", [b"\r\n", b"\r"])
def test_other_line_ends_and_a_byte_order_mark_give_the_same_header(line_end):
    Path("factored.fbs").write_bytes(
        b"\xef\xbb\xbf" + FACTORED.read_bytes().replace(b"\n", line_end)
    )
    optstatec("factored.fbs")
    assert of_any_release("factored.hpp") == (HERE / "factored.hpp.golden").read_text()


def test_stock_flatc_accepts_every_schema():
    folders = ["schema/optimizers", "examples/third_party", "tests/schema"]
    schemas = [path for folder in folders for path in (ROOT / folder).glob("*.fbs")]
    assert len(schemas) > 20
    # FlatBuffers 2 takes a string's default only for some languages.
    language = ["--rust"] if "version 2." in run("flatc", "--version") else ["--binary", "--schema"]
    for schema in schemas:
        joined = re.sub(r'"[^"]*"', lambda text: " ".join(text[0].split()), schema.read_text())
        Path("joined.fbs").write_text(joined)  # It knows no rule that spans lines.
        run(
            "flatc",
            *language,
            "--no-warnings",
            "-I",
            schema.parent,
            "-I",
            ROOT / "schema",
            "joined.fbs",
        )


def test_compat_lists_every_breaking_change():
    old = FACTORED.read_text()
    Path("same.fbs").write_text(old.replace("1e-2", "0.01").replace("beta1 < 1", "beta1 <= 1"))
    assert optstatec("--compat", FACTORED, "same.fbs") == ""
    broken = old.replace("1e-2", "0.1").replace('"float32"', '"float16"').replace("step:", "count:")
    Path("new.fbs").write_text(broken)
    assert optstatec("--compat", FACTORED, "new.fbs", status=1).count("breaking change") == 4
    Path("new.fbs").write_text(broken.replace("version: 1", 'version: 2, migrate: "upgrade"'))
    assert optstatec("--compat", FACTORED, "new.fbs") == ""
    optstatec(status=2)


def schema_with(state, group="", more=""):
    return f"""include "optstate.fbs";
table Mine (optimizer: "mine") {{ group: Group; state: State; }}
table Group {{ rank: long = null; {group} }}
table State {{ {state} }}
{more}"""


def shaped(shape, more=""):
    return f'm: optstate.Tensor (shape: "{shape}"{more});'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (schema_with("", "side: Side = left;", "enum Side : byte { left }"), "move it above"),
        (schema_with("", "side: Side;", "enum Side : byte { left }"), "move it above"),
        (schema_with("", "lr: Double = 1e-3;"), "unknown type 'Double'; did you mean 'double'?"),
        (schema_with("m: optstate.Tensor (when: \u201cTrue\u201d);"), "curly quote"),
        (schema_with('m: string (check: "m == \u2018a\u2019");'), "curly quote"),
        (schema_with(shaped("[param.numel / 2]")), "write '//'"),
        (schema_with(shaped("[sqrt(param.numel)]")), "round it with floor()"),
        (schema_with(shaped("[group.rank]")), "error: 'group.rank' may be None here"),
        (schema_with(shaped("[group.rank] if group.rank is None else []")), "may be None here"),
        (schema_with('r: long (let: "group.rank");' + shaped("[r]")), "4:36: error: 'group.rank'"),
        (schema_with('r: long (let: "param.ndim / 2");'), "expected an integer"),
        (schema_with(shaped("[param.size(0)]")), "write .shape[i] in place of .size(i)"),
        (schema_with(shaped("[param.numel()]")), "write .numel in place of .numel()"),
        (schema_with(shaped("[param.shape[0], -1]")), "write _ for any size"),
        (schema_with('a: [long] (keys: "int", wire: "acc_*");'), "write {index} once"),
        (schema_with('a: long (wire: "acc_{index}");'), "declare a list"),
        (schema_with('a: long (wire: "t[0][1]");'), "has a gap before item 1"),
        (schema_with('a: long (wire: "t[0]"); b: long (wire: "t[0][0]");'), "in different ways"),
        (schema_with('a: [long] (default: "[1.5]");'), "no constant of the list's type"),
        (schema_with("inner: optstate.Optimizer;"), "the table that has the 'optimizer'"),
        (
            schema_with('a: long (deprecated); b: long (init: "a");'),
            "only the 'init' of a 'backfill'",
        ),
        (schema_with('a: long (deprecated); b: long (backfill, init: "a");'), "if a is not None"),
        (schema_with('m: optstate.Tensor (backfill, init: "2 * param");'), "still loading"),
        (
            schema_with(
                'a: long (deprecated, backfill, init: "1");'
                'b: long (backfill, init: "a if a is not None else 0");'
            ),
            "older files would lose it",
        ),
        (schema_with('a: long (deprecated, wire: "b"); b: double;'), "which to drop"),
        (
            schema_with(
                'n: long; r: long (let: "n"); p: P;', more=f"table P {{ {shaped('[r]')} }}"
            ),
            "'r' reads 'n' of State",
        ),
        (schema_with("", more="enum E : byte { a (hint) }"), "takes only 'wire'"),
        (schema_with(shaped("[1,\n  oops]")), "5:3: error: unknown name 'oops'"),
        (schema_with('r: long (let: "r + 1");'), "'r' must be declared above"),
        (schema_with('m: optstate.Tensor (values: "finite, postive");'), "did you mean 'positive'"),
    ],
)
def test_an_error_gives_the_cause_and_the_cure(text, message):
    Path("a.fbs").write_text(text)
    assert message in optstatec("a.fbs", status=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (schema_with(shaped("[1]", ', when: "group.rank > 1"')), "'group.rank' may be None here"),
        (schema_with(shaped("[group.rank] if group.rank is not None else []")), ""),
        (schema_with(shaped("[] if param.ndim < 2 or group.rank is None else [group.rank]")), ""),
        (schema_with(shaped("[group.rank]", ', when: "group.rank in (1, 2)"')), ""),
        ('include "optstate.fbs"; table Group { lr: double; }', "no table here is an optimizer"),
        (schema_with(shaped("[1]")).replace('"mine"', '"lion"'), "'lion' is a shipped kind"),
        (schema_with("exp_avg: optstate.Tensor;").replace('"mine"', '"lion"'), ""),
    ],
)
def test_a_schema_that_can_work_gets_at_most_a_warning(text, message):
    Path("a.fbs").write_text(text)
    said = optstatec("a.fbs")
    assert message in said
    assert ("warning: " in said) == bool(message)
    assert Path("a.hpp").exists()


def test_compat_sees_through_named_expressions_and_counts_a_new_rule_on_values():
    galore = ROOT / "tests/schema/galore.fbs"
    for old, new, breaks in [
        ("columns", "width", 0),
        ("min(param.shape)", "max(param.shape)", 2),
        ("finite, non_negative", "finite", 0),
        ("finite, non_negative", "positive", 1),
        ("d >= group.d0", "d > group.d0", 1),
    ]:
        Path("new.fbs").write_text(galore.read_text().replace(old, new))
        said = optstatec("--compat", galore, "new.fbs", status=min(breaks, 1))
        assert said.count("breaking change") == breaks


def test_several_schemas_are_written_only_if_all_are_sound():
    Path("a.fbs").write_text(schema_with(""))
    Path("b.fbs").write_text(schema_with(shaped("[1]", ', when: "group.rank > 1"')))
    assert "warning: " in optstatec("--check", "a.fbs", "b.fbs")
    assert "b.fbs:4:" in optstatec("--Werror", "a.fbs", "b.fbs", status=1)
    assert sorted(os.listdir()) == ["a.fbs", "b.fbs"]
    optstatec("a.fbs", "b.fbs", "-o", "out", "--depfile", "deps")
    assert sorted(os.listdir("out")) == ["a.hpp", "b.hpp"]
    assert Path("deps").read_text().count(".hpp: ") == 2
    Path("out/a.fbs").write_text(schema_with(""))
    assert "also gives" in optstatec("a.fbs", "out/a.fbs", status=1)
