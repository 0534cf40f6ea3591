"""inspect and verify on a folder as attach() writes it."""

import json
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch
from common import trained
from conftest import optstate


def make_folder(weight=1.0):
    Path("run").mkdir()
    torch.save(trained()[1].state_dict(), "run/optimizer.pt")
    safetensors.torch.save_file({"w": torch.full([300], weight)}, "run/model.safetensors")
    Path("run/sampler.bin").write_text("no checkpoint")
    files = {path.name: {"bytes": path.stat().st_size} for path in Path("run").iterdir()}
    for name in ("model.safetensors", "sampler.bin"):
        files[name]["crc32"] = [zlib.crc32(Path("run", name).read_bytes())]
    Path("run/optstate.json").write_text(json.dumps({"version": 1, "files": files}))


def test_inspect_shows_the_files_the_weights_and_the_optimizer():
    make_folder()
    text = optstate("inspect", "run")
    assert "  sampler.bin: 13 B\n" in text
    assert "w: float32[300]" in text
    assert "optimizer: adamw, 1 group, 4 parameters, 4 with state, step 3" in text
    found = json.loads(optstate("inspect", "run", "--json"))
    assert found["files"]["sampler.bin"] == 13
    assert found["checkpoints"]["optimizer.pt"]["optimizers"][0]["kind"] == "adamw"


def test_verify_checks_the_optimizer_s_rules_and_on_request_the_weights():
    make_folder(float("inf"))
    assert "of its 3 files match\n  optimizer: follows the rules" in optstate("verify", "run")
    error = optstate("verify", "run", "--finite", status=1)
    assert "in model.safetensors, w: has 0 NaN and 300 inf" in error


@pytest.mark.parametrize("name", ["optimizer.pt", "model.safetensors", "sampler.bin"])
def test_verify_names_a_damaged_or_missing_file(name):
    make_folder()
    path = Path("run", name)
    content = bytearray(path.read_bytes())
    content[min(200, len(content) - 1)] ^= 1
    path.write_bytes(content)
    error = optstate("verify", "run", status=1)
    assert name in error
    assert "is damaged" in error
    path.unlink()
    assert f"{name}: was saved, but is missing" in optstate("verify", "run", status=1)


def test_its_weights_are_read_as_a_model_s_and_checked_against_its_list():
    make_folder()
    Path("run/optimizer.pt").unlink()
    optstate("convert", "run", "weights.pt")
    assert torch.load("weights.pt")["w"].equal(torch.ones(300))
    safetensors.torch.save_file({"w": torch.zeros(300)}, "run/model.safetensors")
    assert "its CRC differs" in optstate("convert", "run", "weights.pt", status=1)
