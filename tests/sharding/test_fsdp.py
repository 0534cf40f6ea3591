"""Real FSDP2 on Gloo ranks, to and from optstate and DCP."""

from pathlib import Path

import torch
from common import assert_same, state_by_name
from conftest import driver, optstate, torchrun

WORKER = Path(__file__).with_name("fsdp_worker.py")


def test_two_fsdp_ranks_resume_on_three_and_in_cpp():
    torchrun(2, WORKER, "save")
    expected = torch.load("expected.pt")
    torch.save({"model": expected["model"]}, "model.pt")
    ours = "runs/step-000000003.optstate"
    for source in ("numbered", ours, "hooked", "flattened", "nested"):
        by_position = ["--by-position"] * (source == "numbered")
        driver("adamw", "model.pt", source, "cpp.pt", 0, *by_position)
        loaded = torch.load("cpp.pt")["optimizer"]
        assert_same(state_by_name(loaded), expected["state"], source)
        assert loaded["param_groups"][0]["lr"] == expected["lr"]

    assert optstate("diff", ours, "nested") == "no differences\n"
    assert "shard [4:7, 0:5]" in optstate("inspect", "nested")
    assert "all checksums match" in optstate("verify", "--finite", "nested")
    optstate("convert", "nested", "merged.pt")
    optstate("convert", ours, "ours-as-dcp", "--to", "dcp")
    torch.save({"model": expected["model"], "optim": loaded}, "renamed.pt")
    optstate("convert", "renamed.pt", "cpp-as-dcp", "--to", "dcp")

    torchrun(3, WORKER, "resume")
    errors = torch.load("errors.pt")
    assert errors == [errors[0]] * 3
    assert "lr is 0.1, expected 0.05 (on rank 1)" in errors[0]
