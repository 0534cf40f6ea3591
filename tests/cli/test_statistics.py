"""inspect --stats, against PyTorch's own reductions."""

import json
import math
import subprocess

import optstate
import pytest
import torch
from conftest import BUILD


def inspect(*arguments):
    command = [BUILD / "bin/optstate", "inspect", "--stats", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def expected(name, *tensors):
    wide = [t.abs().double() if t.is_complex() else t.double() for t in tensors]
    values = torch.cat([t.flatten() for t in wide])
    finite = values[values.isfinite()]
    ranges = (finite.min(), finite.max(), finite.norm()) if len(finite) else (None,) * 3
    return {
        "name": name,
        "elements": len(values),
        "non_finite": len(values) - len(finite),
        **{
            key: None if number is None else pytest.approx(number.item(), rel=1e-6, abs=0)
            for key, number in zip(("min", "max", "norm"), ranges, strict=True)
        },
    }


@pytest.mark.parametrize("format", ["optstate", "torch", "safetensors", "dcp"])
def test_each_field_and_tensor_has_its_range_norm_and_non_finite_count(tmp_path, format):
    torch.manual_seed(0)
    model = torch.nn.Linear(700, 900)
    optimizer = torch.optim.AdamW(model.named_parameters())
    model(torch.randn(2, 700)).square().sum().backward()
    model.weight.grad[800, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    optimizer.step()
    odd = {
        "half": torch.randn(9).bfloat16(),
        "count": torch.arange(-3, 4),
        "complex": torch.randn(4, dtype=torch.cfloat),
        "lost": torch.full((2,), math.nan),
        "empty": torch.zeros(0),
    }
    checkpoint = optstate.Checkpoint().add("optimizer", optimizer).add("odd", odd)
    checkpoint.save(tmp_path / "a", format=format)

    found = json.loads(inspect(tmp_path / "a", "--json").stdout)["stats"]
    moments = [state["exp_avg"] for state in optimizer.state.values()]
    assert expected("optimizer.*.exp_avg", *moments) in found["fields"]
    assert expected("optimizer.weight.exp_avg", moments[0]) in found["tensors"]
    assert expected("odd", *(odd[name] for name in odd if name != "count")) in found["fields"]
    for name, tensor in odd.items():
        assert expected(f"odd.{name}", tensor) in found["tensors"]
    lines = inspect(tmp_path / "a").stdout.splitlines()
    (line,) = [line for line in lines if line.endswith("optimizer.*.exp_avg")]
    assert line.split()[:2] == ["630900", "3"]


def test_views_count_their_own_elements_and_a_tied_tensor_counts_once(tmp_path):
    base = torch.arange(24.0).view(4, 6)
    huge = torch.full((4,), 1e200, dtype=torch.double)
    tree = {"a": base[:, 1:3], "b": base[1].expand(3, 6), "c": base, "d": base}
    torch.save({"views": tree, "huge": {"x": huge}}, tmp_path / "a.pt")
    found = json.loads(inspect(tmp_path / "a.pt", "--json").stdout)["stats"]
    assert all(expected(f"views.{key}", view) in found["tensors"] for key, view in tree.items())
    assert found["fields"][0] == expected("views", tree["a"], tree["b"], base)
    assert found["fields"][1]["norm"] == pytest.approx(2e200)


def test_what_is_not_finite_comes_first_and_then_what_lies_far_above_its_field(tmp_path):
    scales = {"small": 0.01, "usual": 1, "large": 50, "also_usual": 1.1, "bad": math.nan}
    tensors = {name: torch.full((len(name),), float(scale)) for name, scale in scales.items()}
    others = {"huge_as_all_others": torch.full((3,), 1e9), "ids": torch.arange(10**6, 10**6 + 9)}
    optstate.write(tmp_path / "a.optstate", {"other": others, "model": tensors})
    found = json.loads(inspect(tmp_path / "a.optstate", "--json").stdout)["stats"]
    order = ["model.bad", "model.large", "model.also_usual", "other.huge_as_all_others"]
    assert [row["name"] for row in found["tensors"]][:4] == order
    lines = inspect(tmp_path / "a.optstate").stdout.splitlines()
    assert [line.split()[-2] for line in lines if line.endswith("model.large")] == ["50"]


@pytest.mark.parametrize("dtype", [torch.float, torch.bfloat16, torch.half])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_a_norm_neither_vanishes_nor_overflows(tmp_path, dtype, scale):
    values = (torch.randn(301, 1001, generator=torch.manual_seed(0)) * scale).to(dtype).T
    torch.save({"x": values}, tmp_path / "a.pt")
    (row,) = json.loads(inspect(tmp_path / "a.pt", "--json").stdout)["stats"]["tensors"]
    assert row == expected("x", values)


def test_damage_is_reported_in_place_of_statistics(tmp_path):
    path = tmp_path / "a.optstate"
    optstate.write(path, {"x": torch.ones(1024)})
    path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    result = inspect(path)
    assert result.returncode == 1
    assert "x: is damaged" in result.stderr
    assert result.stdout == ""


def test_a_counter_does_not_swamp_its_field_s_norm():
    model = {"batches": torch.tensor(10**6), "w": torch.tensor([3.0, 4]), "mask": torch.ones(2) > 0}
    optstate.write("a.optstate", {"model": model, "counts": {"seen": torch.tensor([6, 8])}})
    fields = json.loads(inspect("a.optstate", "--json").stdout)["stats"]["fields"]
    assert [(row["name"], row["norm"]) for row in fields] == [("model", 5), ("counts", 10)]
