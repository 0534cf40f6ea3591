"""--key with a prefix of names, diff --json, and the bar on a terminal."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import optstate
import pytest
import torch
from conftest import optstate as command


def layered():
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(11))
    return torch.nn.ModuleDict({"layers": layers})


@pytest.mark.parametrize("name", ["a.optstate", "a.pt", "a.safetensors"])
@pytest.mark.parametrize("is_flat", [False, True])
def test_a_key_selects_the_names_that_start_with_its_whole_segments(name, is_flat):
    model = layered()
    flat = model.state_dict(prefix="model.")
    optstate.write(name, dict(flat)) if is_flat else optstate.Checkpoint(model=model).save(name)
    command("convert", name, "one.pt", "--key", "model.layers.1")
    torch.testing.assert_close(torch.load("one.pt"), dict(model.layers[1].state_dict()))
    assert optstate.read(name, key="model.layers.10")["bias"].equal(model.layers[10].bias)
    said = command("inspect", name, "--key", "model.lay", status=1)
    assert "nothing at the key" in said and "; model has layers" in said
    said = command("inspect", name, "--key", "model.layers.1.weights", status=1)
    assert "; model.layers.1 has weight, bias" in said


@pytest.mark.parametrize("entry", ["optimizer", "app.optimizer"])
def test_a_key_selects_a_layer_s_optimizer_state(entry):
    model = layered()
    optimizer = torch.optim.Adam(model.named_parameters())
    sum(param.sum() for param in model.parameters()).backward()
    optimizer.step()
    optstate.Checkpoint(optimizer=optimizer).save("optimizer")
    torch.save({"app": {"optimizer": optimizer.state_dict()}}, "app.optimizer")
    found = json.loads(command("inspect", entry, "--key", f"{entry}.layers.1", "--json", "--stats"))
    assert {row["name"]: row["elements"] for row in found["stats"]["fields"]} == {
        f"{entry}.*.{field}": count
        for field, count in {"step": 2, "exp_avg": 6, "exp_avg_sq": 6}.items()
    }
    assert found["other"].keys() == {"weight", "bias"}
    assert found["other"]["bias"]["exp_avg"]["shape"] == [2]


def test_diff_gives_its_differences_as_json():
    optstate.write("a.optstate", {"w": torch.tensor([1.0, 2, 3]), "lr": 1, "old": 0})
    optstate.write("b.pt", {"w": torch.tensor([1.0, 2.5, 1]), "lr": 2})
    found = json.loads(command("diff", "a.optstate", "b.pt", "--json", status=1))
    tensor, *others = found["differences"]
    assert not found["equal"]
    assert [tensor[key] for key in ("path", "differing", "largest_difference")] == ["w", 2, 2]
    assert others == [
        {"path": "lr", "message": "1 -> 2"},
        {"path": "old", "message": "only in the first"},
    ]
    assert json.loads(command("diff", "b.pt", "b.pt", "--json")) == {
        "equal": True,
        "differences": [],
    }


SLOW_STORE = """
import sys, time, fsspec, optstate, torch
from fsspec.implementations.memory import MemoryFileSystem
from optstate.__main__ import main
optstate.write("memory://a.optstate", {"w": torch.ones(20_000_000)})
def slowly(*arguments, fast=MemoryFileSystem.cat_file, **options):
    time.sleep(0.3)
    return fast(*arguments, **options)
MemoryFileSystem.cat_file = slowly
sys.argv[1:] = ["verify", "memory://a.optstate"]
sys.exit(main())
"""


def test_a_long_job_draws_a_bar_on_a_terminal_and_erases_it():
    screen, terminal = pty.openpty()
    process = subprocess.Popen([sys.executable, "-c", SLOW_STORE], stderr=terminal)
    os.close(terminal)
    drawn = b""
    with suppress(OSError):  # A terminal that nobody holds ends its output with an error.
        while more := os.read(screen, 1 << 16):
            drawn += more
    os.close(screen)
    assert process.wait() == 0
    assert b"verifying [" in drawn and b"of 80.0 MB" in drawn
    assert drawn.endswith(b"\r\033[K")
