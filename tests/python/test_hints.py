"""A rename hint works when it is pasted, or there is none."""

import optstate
import pytest
import torch


def optimizer_of(names):
    return torch.optim.SGD([(name, torch.nn.Parameter(torch.ones(1))) for name in names])


def error_of(saved, live, **options):
    optstate.save("run", optimizer_of(saved))
    with pytest.raises(optstate.Error) as raised:
        optstate.load("run", optimizer_of(live), **options)
    return raised.value


@pytest.mark.parametrize(
    ("saved", "live", "renames"),
    [
        (["module.a.w", "module.b.w"], ["a.w", "b.w"], []),
        (["body.w", "lm_head.w"], ["body.w", "head.w"], []),
        (["old.a.w", "lm_head.w"], ["new.a.w", "head.w"], [optstate.Rename.prefix("old", "new")]),
        (["old.a.w", "old.b.w"], ["net.a.w", "net.b.w"], [optstate.Rename.prefix("old", "new")]),
    ],
)
def test_a_hint_works_when_pasted(saved, live, renames):
    pasted = error_of(saved, live, renames=renames).hint.removeprefix("load with ")
    report = optstate.load("run", optimizer_of(live), **eval(f"dict({pasted})"))
    assert sorted(report.loaded) == sorted(live)


def test_added_adapters_get_no_hint_that_shifts_the_layers():
    live = ["layers.0.base.w", "layers.0.lora.w", "layers.1.w"]
    assert "Rename" not in error_of(["layers.0.w", "layers.1.w"], live).hint


def test_a_huge_mismatch_has_a_short_text_and_all_its_problems():
    error = error_of([f"a.{i}.w" for i in range(5000)], [f"b{i}.{'x' * 100}" for i in range(5000)])
    assert len(error.problems) == 10000
    assert len(str(error)) < 50_000


def test_a_hint_offers_a_pattern_that_works():
    def build(inner):
        names = [f"h.{i}.{part}.weight" for i in range(3) for part in (inner, "mlp")]
        return torch.optim.SGD([(name, torch.ones(1, requires_grad=True)) for name in names])

    optstate.save("run", build("attn.c_attn"))
    target = build("attn.c_attn.base_layer")
    with pytest.raises(optstate.Error) as caught:
        optstate.load("run", target)
    assert 'Rename.pattern("h.*.attn.c_attn", "h.*.attn.c_attn.base_layer")' in caught.value.hint
    rule = optstate.Rename.pattern("h.*.attn.c_attn", "h.*.attn.c_attn.base_layer")
    assert len(optstate.load("run", target, renames=[rule]).renamed) == 3


def test_hints_name_the_options_for_added_dropped_and_resized_layers():
    def checkpoint_of(**widths):
        model = torch.nn.ModuleDict({name: torch.nn.Linear(2, n) for name, n in widths.items()})
        return optstate.Checkpoint(model=model, optimizer=torch.optim.Adam(model.parameters()))

    checkpoint_of(a=2, b=2).save("run")
    for changed, option, value in [
        (checkpoint_of(a=2, b=2, c=2), "allow_missing", True),
        (checkpoint_of(a=2), "allow_unexpected", True),
        (
            checkpoint_of(a=2, b=3),
            "shape_policies",
            {"b.weight": "keep_live", "b.bias": "keep_live"},
        ),
    ]:
        with pytest.raises(optstate.Error) as raised:
            changed.load("run")
        assert option in raised.value.hint and "\n" not in raised.value.hint
        assert "model/a.weight" in changed.load("run", **{option: value}).loaded
