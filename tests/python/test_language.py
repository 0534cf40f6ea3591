"""The schema language as a Python user meets it: a schema means what it says."""

from pathlib import Path

import optstate
import pytest
import torch
from common import assert_same
from conftest import optstate as command
from conftest import optstatec

T = "optstate.Tensor"


def schema(group="", state="", more="", head="", path="mine.fbs"):
    Path(path).write_text(
        f'include "optstate.fbs";\n{more}\n'
        f'table Mine (optimizer: "mine"{head}) {{ group: Group; state: State; }}\n'
        f"table Group {{ {group} }}\ntable State {{ {state} }}\n"
    )
    return optstate.load_schema(path)


def optimizer(options=(), state=(), shape=(2, 3), name="fc.weight"):
    param = torch.nn.Parameter(torch.ones(shape))
    made = torch.optim.Optimizer([(name, param)], dict(options))
    if state:
        made.state[param].update(state)
    return made


def state_of(made):
    return next(iter(made.state.values()))


def refusal(kind, *args, **more):
    with pytest.raises(optstate.Error) as error:
        optstate.save("refused.optstate", optimizer(*args, **more), kind=kind)
    return str(error.value)


def assert_survives(kind, options=(), state=(), **more):
    source = optimizer(options, state, **more)
    for file in ("run.optstate", "run.pt", "run.safetensors"):
        optstate.save(file, source, kind=kind)
        target = optimizer(options, **more)
        optstate.load(file, target, kind=kind)
        assert_same(target.state_dict(), source.state_dict())


def test_a_bar_binds_more_tightly_than_if_as_in_python():
    kind = schema(
        "merge: bool = false;",
        f'm: {T} (shape: "param.shape if not group.merge else [_] | [_] * 2");',
    )
    assert "has shape [9, 9], expected [2, 3]" in refusal(
        kind, {"merge": False}, {"m": torch.zeros(9, 9)}
    )
    assert_survives(kind, {"merge": True}, {"m": torch.zeros(9, 9)})


@pytest.mark.parametrize("declared", ["optstate.Dtype = null", "optstate.Any"])
def test_an_option_gives_a_dtype(declared):
    kind = schema(
        f"mu: {declared};", f'm: {T} (dtype: "param.dtype if group.mu is None else group.mu");'
    )
    half = {"m": torch.zeros(2, 3, dtype=torch.bfloat16)}
    assert_survives(kind, {"mu": torch.bfloat16}, half)
    assert "has dtype bfloat16, expected float32" in refusal(kind, {"mu": None}, half)
    assert "mu" in refusal(kind, {"mu": "bfloat16"}, half)


def test_wire_reaches_into_nested_tuples_and_keeps_their_form():
    kind = schema(
        'a: double = 3 (wire: "ns[0][0]", check: "a < 5"); b: double = 4 (wire: "ns[0][1]");'
    )
    assert_survives(kind, {"ns": [(1.0, 2.0)]})
    assert "ns[0][0] is 7.0" in refusal(kind, {"ns": [(7.0, 2.0)]})
    assert "expected a tuple of 2 items" in refusal(kind, {"ns": [(1.0, 2.0, 3.0)]})


def test_an_enum_s_value_is_saved_under_its_wire_name():
    kind = schema("mode: Mode = a;", more='enum Mode : byte { a (wire: "one-diag"), b }')
    assert_survives(kind, {"mode": "one-diag"})
    assert "expected one of 'one-diag', 'b'" in refusal(kind, {"mode": "a"})


def test_numbered_keys_are_a_list_with_gaps():
    kind = schema(
        state=f"""sums: [{T}] (wire: "sum_{{index}}", length: "param.ndim",
        item_when: "param.shape[index] > 2", shape: "[param.shape[index]]");"""
    )
    assert_survives(kind, {}, {"sum_1": torch.ones(3)}, shape=(2, 3, 1))
    assert "is missing, but is needed" in refusal(
        kind, {}, {"sum_1": torch.ones(3)}, shape=(2, 3, 4)
    )
    assert "has length 3, expected 2" in refusal(
        kind, {}, {"sum_1": torch.ones(3), "sum_2": torch.ones(3)}
    )
    assert "sum_01 is not in the schema" in refusal(kind, {}, {"sum_1": torch.ones(3), "sum_01": 1})


def test_a_rule_reads_the_name_of_each_parameter_of_one_shape():
    kind = schema(
        state=f"""step: long; v: {T} (when: "'embed' in param.name
        and not param.name.endswith('bias')");"""
    )
    params = {name: torch.nn.Parameter(torch.ones(2)) for name in ("fc", "embed.bias", "embed.w")}
    made = torch.optim.Optimizer(params.items(), {})
    made.state.update({p: {"step": 1} for p in params.values()})
    with pytest.raises(optstate.Error) as error:
        optstate.save("run.optstate", made, kind=kind)
    assert [problem.path for problem in error.value.problems] == [("embed.w", "v")]


def test_a_check_on_parameters_shows_before_any_step():
    kind = schema(head=', check: "param.ndim == 2"')
    assert "fc.weight: is float32[3], but mine needs param.ndim == 2" in refusal(kind, shape=(3,))
    run = optstate.Checkpoint().add("optimizer", optimizer(shape=(3,)), kind=kind)
    with pytest.raises(optstate.Error, match="needs param.ndim == 2"):
        optstate.CheckpointDirectory("run").resume(run)


def test_a_nested_table_sees_the_lets_and_the_index_around_it():
    block = f"""table Block {{
      rows: long (let: "min(size, param.shape[0] - index * size)");
      sides: [{T}] (length: "2", shape: "[rows if index == 0 else outer.index + 1]"); }}"""
    kind = schema(
        "block: long = 2;",
        'size: long (let: "group.block"); blocks: [Block] (length: "ceil(param.shape[0] / size)");',
        block,
    )
    blocks = [{"sides": [torch.ones(rows), torch.ones(i + 1)]} for i, rows in enumerate((2, 2, 1))]
    assert_survives(kind, {"block": 2}, {"blocks": blocks}, shape=(5,))
    assert "blocks[0].sides[0] has shape [1], expected [2]" in refusal(
        kind, {"block": 2}, {"blocks": blocks[::-1]}, shape=(5,)
    )


@pytest.mark.parametrize("file", ["old.optstate", "old.pt", "old.safetensors"])
def test_one_declaration_migrates_old_files(file):
    betas = 'b1: double = 0.9 (wire: "betas[0]"); b2: double = 0.99 (wire: "betas[1]");'
    old = schema(
        betas + "flag: bool = true; half_life: double;",
        f'mu: {T}; junk: {T} (shape: "[7]");',
        path="old.fbs",
    )
    new = schema(
        betas
        + """b3: double = 0.5 (wire: "betas[2]"); flag: bool = true (deprecated);
        half_life: double (deprecated); steps: [long] (default: "[1, 2]");
        decay: double = 1 (backfill, init: "0.5 ** (1 / half_life)
                                            if half_life is not None else 1");""",
        f"""mu: {T} (deprecated); junk: {T} (deprecated);
        slow: {T} (backfill, init: "sqrt(abs(0.5 * mu)) + 1 if mu is not None else 0");
        start: {T} (backfill, shape: "[param.shape[1]] * 2", init: "group.decay * eye");""",
        path="new.fbs",
    )
    assert optstatec("--compat", "old.fbs", "new.fbs") == ""
    mu = torch.randn(2, 3)
    source = optimizer(
        {"betas": (0.8, 0.9), "flag": False, "half_life": 0.5}, {"mu": mu, "junk": torch.ones(7)}
    )
    optstate.save(file, source, kind=old)
    target = optimizer({"betas": (0.1, 0.2, 0.3), "decay": 1.0, "steps": [5]})
    optstate.load(file, target, kind=new, dry_run=True)
    optstate.load(file, target, kind=new)
    options = {k: v for k, v in target.param_groups[0].items() if not k.startswith("param")}
    assert options == {"betas": (0.8, 0.9, 0.5), "decay": 0.25, "steps": [1, 2]}
    assert_same(
        state_of(target), {"slow": (0.5 * mu).abs().sqrt() + 1, "start": 0.25 * torch.eye(3)}
    )


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ('shape: "[_, _]", init: "2 * mu if mu is not None else 0"', "leaves its shape"),
        ('dtype: "uint8", init: "300"', "cannot be evaluated"),
    ],
)
def test_a_backfill_that_cannot_be_made_is_refused(field, cause):
    old = schema(state=f"mu: {T};", path="old.fbs")
    new = schema(state=f"mu: {T} (deprecated); nu: {T} (backfill, {field});", path="new.fbs")
    optstate.save("old.optstate", optimizer(state={"mu": torch.ones(2, 3)}), kind=old)
    with pytest.raises(optstate.Error, match=f"nu.*{cause}"):
        optstate.load("old.optstate", optimizer(), kind=new)


def test_a_default_never_completes_the_tuple_of_a_shipped_class():
    params = [("w", torch.nn.Parameter(torch.ones(2)))]
    saved = torch.optim.Adam(params).state_dict()
    saved["param_groups"][0]["betas"] = (0.5,)
    torch.save(saved, "short.pt")
    with pytest.raises(optstate.Error, match="betas"):
        optstate.load("short.pt", torch.optim.Adam(params, betas=(0.9, 0.95)))


def test_a_rule_spans_lines_also_in_an_included_file():
    Path("part.fbs").write_bytes(
        b'include "optstate.fbs";\r\n'
        b'table Part { m: optstate.Tensor (when: "param.ndim > 1\r\n\tand True"); }'
    )
    kind = schema(state="n: long; part: Part (mixin);", more='include "part.fbs";')
    assert "since param.ndim > 1 and True" in refusal(kind, {}, {"n": 1})


def test_a_file_of_0_2_0_whose_rule_meant_something_else_still_verifies():
    file = Path(__file__).parents[1] / "compatibility/format-2/loose-bar.optstate"
    assert "follows the rules of mine" in command("verify", file)
    kind = schema('a: double = 3 (wire: "ns[0][0]");', f'm: {T} (shape: "any");')
    target = optimizer({"ns": ((0.0,),)})
    optstate.load(file, target, kind=kind)
    assert target.param_groups[0]["ns"] == ((1.0,),)


def test_a_wrapper_with_groups_of_its_own_is_refused():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, named):
            super().__init__(named, {})
            self.inner = torch.optim.SGD(named)

    with pytest.raises(
        optstate.Error, match="param_groups.* are not those of the optimizer in inner"
    ):
        optstate.save(
            "run.optstate", Wrapper([("w", torch.ones(2, requires_grad=True))]), kind="sam"
        )
