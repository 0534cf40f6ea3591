"""The released API. Add to these, and change nothing."""

from pathlib import Path

import optstate
import torch
from conftest import BUILD, run

FIXTURES = Path(__file__).with_name("format-1")


def test_the_program_that_uses_the_whole_cpp_api_passes():
    run(BUILD / "bin/whole_api")
    assert Path("runs/step-000000002.optstate/manifest.optstate").exists()


def test_the_python_names_and_options_remain():
    names = """Checkpoint CheckpointDirectory Error LoadOptions LoadReport Problem Ranks Rename
        Resumed SaveHandle SaveOptions __version__ flatten load release_snapshot_memory save
        save_async unflatten"""
    assert all(hasattr(optstate, name) for name in names.split())
    shapes = {"fc.weight": (5, 3), "fc.bias": (5,), "unused": (2,)}
    params = {name: torch.zeros(shape, requires_grad=True) for name, shape in shapes.items()}
    optimizer = torch.optim.AdamW(params.values())
    shared = {
        "named_parameters": params,
        "kind": "adamw",
        "max_threads": 1,
        "progress": None,
        "ranks": None,
    }
    report = optstate.load(
        FIXTURES / "sharded.optstate",
        optimizer,
        **shared,
        mode="direct",
        verify_payload=True,
        dry_run=False,
        allow_missing=False,
        allow_unexpected=False,
        allow_regrouping=False,
        allow_casts=True,
        allow_first_rank_values=False,
        require_same_fields=False,
        policies={},
        default_policy="take_saved",
        renames=[],
        key="optimizer",
        names=[],
        by_position=False,
    )
    assert report.changed["param_groups[0].lr"] == (1e-3, 0.25)
    assert optimizer.state[params["fc.weight"]]["exp_avg"][4, 2] == 114
    optstate.save("run.optstate", optimizer, **shared, groups=False)
