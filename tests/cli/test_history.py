"""optstate history, on real runs that go wrong at a known step and layer."""

import json
import math
import os
import sys
from pathlib import Path

import optstate
import pytest
import torch
from conftest import optstate as command
from conftest import run

STEPS = list(range(10, 70, 10))
SPIKE, NAN = 39, 50


def train(name="run", spike=SPIKE, nan=NAN, **options):
    """Returns each saved step's tensors by entry, name and field."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(24, 24) for _ in range(3)))
    model = torch.nn.ModuleDict({"layers": layers})
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    model.register_buffer("count", torch.tensor(3))
    optimizer = torch.optim.AdamW(model.parameters())
    checkpoint, truth = optstate.Checkpoint(model=model, optimizer=optimizer), {}
    with optstate.CheckpointDirectory(name, keep_last=99, **options) as directory:
        for step in range(1, STEPS[-1] + 1):
            layers(torch.randn(16, 24)).square().mean().backward()
            if step == spike:
                layers[1].weight.grad *= 1000
            if step == nan:
                layers[2].bias.grad[:5] = math.nan
            optimizer.step()
            optimizer.zero_grad()
            if step in STEPS:
                directory.save(step, checkpoint)
                truth[step, "model", "mask", "value"] = model.mask
                for key, param in model.named_parameters():
                    truth[step, "model", key, "value"] = param.detach().clone()
                    for field in ("exp_avg", "exp_avg_sq"):
                        truth[step, "optimizer", key, field] = optimizer.state[param][field].clone()
    return truth


def place_of(row):
    return row["step"], row["entry"], row["name"], row["field"]


def as_json(*arguments):
    return json.loads(command("history", "run", "--json", *arguments))


@pytest.mark.parametrize("compress", [False, True])
def test_the_rows_have_what_pytorch_computes(compress):
    truth = train(compress=compress)
    rows = optstate.history("run")
    assert [row["step"] for row in rows] == sorted(step for step, *_ in truth)
    for row in rows:
        values = truth.pop(place_of(row)).double().flatten()
        finite = values[values.isfinite()]
        expected = [finite.norm(), finite.min(), finite.max()] if len(finite) else [math.nan] * 3
        found = [row["norm"], row["min"], row["max"]]
        assert found == pytest.approx(list(map(float, expected)), nan_ok=True, rel=1e-12, abs=0)
        assert row["non_finite"] == len(values) - len(finite)
    assert list(rows[0]) == ["step", "entry", "name", "field", "norm", "min", "max", "non_finite"]
    assert sorted(map(place_of, as_json()["rows"])) == sorted(map(place_of, rows))


def test_it_names_the_step_and_layer_of_a_spike_and_of_the_first_nan():
    train()
    found = as_json("--top", 2)
    assert [place_of(row) for row in found["jumps"]] == [
        (40, "optimizer", "layers.1.weight", "exp_avg_sq"),
        (40, "optimizer", "layers.1.weight", "exp_avg"),
    ]
    assert {place_of(row)[::2] for row in found["first_bad"]} == {(NAN, "layers.2.bias")}
    assert [row["non_finite"] for row in found["first_bad"]] == [5, 5, 5]
    said = command("history", "run", "--top", 2)
    assert f"first NaN or inf is at step {NAN}, in 3 tensors" in said
    assert "and 1 more" in said
    assert "optimizer.layers.1.weight.exp_avg_sq" in said


def test_a_mask_s_infinities_are_no_fault():
    train(nan=None)
    assert as_json()["first_bad"] == []
    assert "No tensor gained a NaN or an inf" in command("history", "run")


def test_a_run_that_is_bad_from_its_first_checkpoint_says_so():
    train(nan=10)
    assert {row["step"] for row in as_json()["first_bad"]} == {10}


def save_steps(*states):
    with optstate.CheckpointDirectory("run", keep_last=99) as directory:
        model = {}
        checkpoint = optstate.Checkpoint(model=model)
        for step, state in enumerate(states, len(directory.steps())):
            model.update({name: torch.tensor(values) for name, values in state.items()})
            directory.save(step, checkpoint)


def test_a_buffer_that_overflowed_before_the_oldest_checkpoint_is_named():
    state = {"running_var": [math.inf, 1], "mask": [-math.inf, 0], "best": math.inf}
    save_steps(state, state)
    assert [row["name"] for row in as_json()["first_bad"]] == ["running_var"]
    assert "at step 0 or before" in command("history", "run")


def test_a_tensor_that_was_zero_or_absent_is_measured_against_its_field():
    start = {"w": [3.0, 4.0], "bias": [0.0], "usual": [0.0]}
    save_steps(start, {"bias": [500.0], "usual": [0.1], "new": [50.0]})
    assert [(row["name"], row["factor"]) for row in as_json()["jumps"]] == [
        ("bias", 100),
        ("new", 10),
    ]


@pytest.mark.filterwarnings("ignore:.*did not resume from")
def test_the_step_at_which_another_run_took_over_is_noted():
    save_steps({"w": [1.0]}, {"w": [1.0]})
    assert as_json()["notes"] == []
    save_steps({"w": [9.0]})
    assert "step 2 was saved by another run" in command("history", "run")


def test_a_field_and_a_key_select_whole_names():
    train()
    rows = optstate.history("run", field="exp_avg", key="optimizer.layers.1")
    assert {place_of(row)[1:] for row in rows} == {
        ("optimizer", f"layers.1.{name}", "exp_avg") for name in ("weight", "bias")
    }
    said = command("history", "run", "--field", "exp", status=1)
    assert "no field 'exp'; it has exp_avg, exp_avg_sq, value" in said
    assert "at the key 'model.lay'" in command("history", "run", "--key", "model.lay", status=1)


def test_a_damaged_step_is_left_out_and_named_and_nothing_changes():
    weight = train()[20, "model", "layers.0.weight", "value"].numpy().tobytes()
    damaged = Path("run/step-000000020.optstate")
    damaged.write_bytes(damaged.read_bytes().replace(weight, bytes(len(weight))))
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    with pytest.warns(UserWarning, match="step 20 is left out.*damaged"):
        assert {row["step"] for row in optstate.history("run")} == set(STEPS) - {20}
    assert "note: step 20 is left out" in command("history", "run")
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


def test_what_is_no_run_is_refused():
    Path("empty").mkdir()
    assert "no checkpoint named step-" in command("history", "empty", status=1)
    with pytest.raises(optstate.Error, match="history of absent.*no such directory"):
        optstate.history("absent")


def test_a_healthy_run_s_picture_has_room_for_its_legend():
    train(nan=None)
    said = run(sys.executable, "-m", "optstate", "history", "run", "--plot", "run.png")
    assert "Warning" not in said and Path("run.png").exists()


def test_the_picture_names_the_layers_that_stand_out():
    train()
    Path("matplotlibrc").write_text("svg.fonttype: none")
    environment = os.environ | {"MATPLOTLIBRC": "matplotlibrc"}
    arguments = ["history", "run", "--top", 1, "--plot", "run.svg"]
    run(sys.executable, "-m", "optstate", *arguments, env=environment)
    picture = Path("run.svg").read_text()
    assert all(text in picture for text in ("layers.1.weight", "layers.2.bias", "first NaN"))
    assert "layers.0" not in picture
    assert "must end in" in run(sys.executable, "-m", "optstate", *arguments[:-1], "a", status=2)
    assert "python -m optstate" in command(*arguments, status=2)


def test_a_missing_matplotlib_is_reported_before_the_run_is_read():
    Path("matplotlib.py").write_text("raise ImportError")
    said = run(sys.executable, "-m", "optstate", "history", "no-run", "--plot", "a.png", status=1)
    assert "pip install matplotlib" in said
