"""optstate diff's numbers, against PyTorch's own."""

import json
from pathlib import Path

import optstate
import pytest
import torch
from conftest import optstate as command


def differences(*files):
    found = json.loads(command("diff", *files, "--json", status=1))["differences"]
    return {each.pop("path"): each for each in found}


def two_versions():
    torch.manual_seed(0)
    first = {
        "odd": torch.randn(37),
        "large": torch.randn(1100, 801),
        "brain": torch.randn(900, 801).bfloat16(),
        "double": torch.randn(200_001).double(),
        "complex": torch.randn(140_000, dtype=torch.cfloat),
        "integers": torch.randint(99, (300_001,)),
    }
    second = {name: tensor + (torch.rand(tensor.shape) < 0.01) for name, tensor in first.items()}
    second["odd"][-1] += 3
    second["large"] = second["large"].T.contiguous().T
    same = {"equal": torch.randn(500, 600), "empty": torch.zeros(0, 3)}
    return same | first, second | same


@pytest.mark.parametrize("other", ["b.optstate", "b.pt", "b.safetensors", "compressed.optstate"])
def test_counts_and_distances_are_right_whatever_the_formats_and_layouts(other):
    first, second = two_versions()
    optstate.write("a.optstate", first)
    optstate.write(other, second, compress=other.startswith("compressed"))
    expected = {}
    for name, tensor in first.items():
        wide = torch.cdouble if tensor.is_complex() else torch.double
        distance = (tensor.to(wide) - second[name].to(wide)).abs()
        if distance.any():
            expected[name] = (distance.count_nonzero().item(), pytest.approx(distance.max().item()))
    for files in (("a.optstate", other), (other, "a.optstate")):
        found = differences(*files)
        assert {n: (d["differing"], d["largest_difference"]) for n, d in found.items()} == expected


def test_what_is_not_finite_is_counted_apart_and_hides_no_distance():
    first, second = torch.zeros(2, 64), torch.zeros(2, 64)
    first[:, 0] = second[:, 0] = torch.nan
    second[:, 1:3] = torch.tensor([torch.nan, torch.inf])
    second[1, 3] = 0.5
    optstate.write("a.pt", {"only": first[0], "both": first[1]})
    optstate.write("b.pt", {"only": second[0], "both": second[1]})
    assert command("diff", "a.pt", "b.pt", status=1).splitlines()[:2] == [
        "only: 2 of 64 elements differ, 2 by a NaN or an inf",
        "both: 3 of 64 elements differ, 2 by a NaN or an inf and the rest by at most 0.5",
    ]


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64])
def test_integers_that_a_double_would_round_still_differ(dtype):
    optstate.write("a.pt", {"w": torch.tensor([2**62, 0, 1], dtype=dtype), "seed": 2**53 + 1})
    optstate.write("b.pt", {"w": torch.tensor([2**62 + 100, 0, 2], dtype=dtype), "seed": 2.0**53})
    found = differences("a.pt", "b.pt")
    assert (found["w"]["differing"], found["w"]["largest_difference"]) == (2, 100)
    assert "seed" in found


@pytest.mark.parametrize("arguments", [["diff"], ["average", "-o", "mean.pt"]])
def test_damage_is_found_in_a_tensor_that_lies_in_another_order(arguments):
    optstate.write("a.optstate", {"w": torch.full((900, 800), 3.0)})
    optstate.write("b.optstate", {"w": torch.full((800, 900), 3.0).T})
    data = bytearray(Path("b.optstate").read_bytes())
    data[data.rindex(b"\0\0@@" * 100)] ^= 1
    Path("b.optstate").write_bytes(data)
    said = command(*arguments, "a.optstate", "b.optstate", status=1)
    assert "w: in b.optstate, " in said and "is damaged" in said
