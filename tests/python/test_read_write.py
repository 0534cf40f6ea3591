"""Files as plain trees, with torch.load as the oracle."""

import collections
import json
import math
import pathlib
import subprocess

import optstate
import pytest
import safetensors.torch
import torch
from conftest import BUILD

FORMATS = ["optstate", "torch", "safetensors", "dcp"]


def same(a, b):
    if isinstance(a, torch.Tensor):
        return a.dtype == b.dtype and a.shape == b.shape and torch.equal(a, b)
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b


def trained():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    optimizer = torch.optim.AdamW(model.named_parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    return model, optimizer


def run_tree():
    model, optimizer = trained()
    return {
        "model": model.state_dict(),
        "optimizers": [optimizer.state_dict()],
        "optimizer": torch.optim.SGD(model.parameters()).state_dict(),
        "other": {3: (1, 2.5, None), "empty": {}, "text": "é", "bytes": b"\xff", "huge": 1 << 70},
    }


@pytest.mark.parametrize("format", FORMATS)
def test_read_is_the_inverse_of_write(tmp_path, format):
    tree = run_tree()
    optstate.write(tmp_path / "a", tree, format=format)
    found = optstate.read(tmp_path / "a")
    assert same(found, tree)
    assert list(found["model"]) == list(tree["model"])
    assert found["model"]._metadata == tree["model"]._metadata
    key = "optimizers.0.state.1.exp_avg"
    assert same(
        optstate.read(tmp_path / "a", key=key), tree["optimizers"][0]["state"][1]["exp_avg"]
    )
    assert same(optstate.read(tmp_path / "a", key="optimizer"), tree["optimizer"])


@pytest.mark.parametrize("name", ["a.optstate", "a.pt", "a.safetensors"])
@pytest.mark.parametrize(
    "tree",
    [
        None,
        3,
        [],
        {},
        torch.ones(2),
        [torch.ones(2)],
        {"": 1},
        {0: 1},
        collections.OrderedDict(a=1),
    ],
    ids=repr,
)
def test_a_tree_need_not_be_a_dict_of_names(tmp_path, name, tree):
    optstate.write(tmp_path / name, tree)
    assert same(optstate.read(tmp_path / name), tree)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("mode", ["automatic", "map"])
def test_read_gives_what_torch_load_gives(tmp_path, is_zip, mode):
    tied = torch.arange(6.0).view(2, 3).t()
    tree = run_tree() | {"tied": [tied, tied]}
    torch.save(tree, tmp_path / "a.ckpt", _use_new_zipfile_serialization=is_zip)
    found = optstate.read(tmp_path / "a.ckpt", mode=mode)
    assert same(found, torch.load(tmp_path / "a.ckpt", weights_only=is_zip))
    assert found["tied"][0].data_ptr() == found["tied"][1].data_ptr()
    assert found["tied"][0].stride() == tied.stride()


def test_stock_readers_open_what_write_wrote(tmp_path):
    tree = run_tree()
    optstate.write(tmp_path / "a.pt", tree)
    assert same(torch.load(tmp_path / "a.pt", weights_only=True), tree)
    optstate.write(tmp_path / "a.safetensors", tree["model"])
    found = safetensors.torch.load_file(tmp_path / "a.safetensors")
    assert same(found, dict(tree["model"]))


def test_checkpoints_and_trees_pass_for_each_other(tmp_path):
    model, optimizer = trained()
    checkpoint = optstate.Checkpoint().add("model", model).add("optimizer", optimizer)
    checkpoint.save(tmp_path / "a.optstate")
    tree = optstate.read(tmp_path / "a.optstate")
    assert same(tree["optimizer"]["state"], optimizer.state_dict()["state"])
    by_name = optstate.read(tmp_path / "a.optstate", key="optimizer.1.bias.exp_avg")
    assert same(by_name, optimizer.state[model[1].bias]["exp_avg"])
    tree["optimizer"]["param_groups"][0]["lr"] = 0.25
    optstate.write(tmp_path / "b.optstate", tree)
    checkpoint.load(tmp_path / "b.optstate")
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_shards_are_joined():
    released = pathlib.Path(__file__).parents[1] / "compatibility" / "format-1"
    whole = optstate.read(released / "sharded.optstate")
    described = subprocess.check_output(
        [BUILD / "bin/optstate", "inspect", released / "sharded.optstate", "--json"]
    )
    (optimizer,) = json.loads(described)["optimizers"]
    states = (whole[optimizer["key"]] if optimizer["key"] else whole)["state"].values()
    shapes = [fields["exp_avg"]["shape"] for fields in optimizer["params"].values() if fields]
    assert [list(state["exp_avg"].shape) for state in states] == shapes


@pytest.mark.parametrize("name", ["a.optstate", "a.pt"])
def test_a_key_reads_no_other_part(tmp_path, name):
    path = tmp_path / name
    optstate.write(path, {"a": {"x": torch.ones(9)}, "b": {"x": torch.full((9,), 7.0)}})
    path.write_bytes(path.read_bytes().replace(torch.full((9,), 7.0).numpy().tobytes(), bytes(36)))
    assert same(optstate.read(path, key="a"), {"x": torch.ones(9)})
    with pytest.raises(optstate.Error, match=f"cannot read .*{name}(.|\n)*b: x is damaged"):
        optstate.read(path)
    with pytest.raises(optstate.Error, match="nothing at the key 'c'; its top level has a, b"):
        optstate.read(path, key="c")


def test_read_runs_none_of_a_files_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"step": 3, "hook": Touches()}, tmp_path / "a.pt")
    with pytest.raises(optstate.Error, match="hook: holds _?io.open"):
        optstate.read(tmp_path / "a.pt")
    assert optstate.read(tmp_path / "a.pt", key="step") == 3
    assert not (tmp_path / "ran").exists()


def test_a_tree_that_cannot_be_written_leaves_the_old_file(tmp_path):
    optstate.write(tmp_path / "a.pt", 1)
    with pytest.raises(optstate.Error, match=r"cannot save .*a\.pt(.|\n)*hooks\[0\]"):
        optstate.write(tmp_path / "a.pt", {"hooks": [lambda: 0]})
    with pytest.raises(TypeError, match="there is no option 'ranks'"):
        optstate.write(tmp_path / "a.pt", 2, ranks=None)
    assert optstate.read(tmp_path / "a.pt") == 1


def test_a_loss_is_a_score_and_the_best_step_resumes(tmp_path):
    progress = {"step": 0}
    checkpoint = optstate.Checkpoint().add("progress", progress)
    with optstate.CheckpointDirectory(tmp_path, keep_last=1, keep_best=1) as directory:
        for progress["step"], loss in enumerate([2.0, 0.5, math.nan, 1.0]):
            score = torch.tensor(loss, requires_grad=True)
            directory.save(progress["step"], checkpoint, score=score)
        assert directory.scores() == {1: 0.5, 3: 1.0}
        assert directory.resume(checkpoint, step=1).step == 1
    assert progress == {"step": 1}


def test_dcp_refuses_a_dict_with_a_tensor_in_an_attribute(tmp_path):
    scales = collections.OrderedDict(a=1)
    scales.offset = torch.ones(2)
    with pytest.raises(optstate.Error, match="scales: is a dict with a tensor in an attribute"):
        optstate.write(tmp_path / "dcp", {"scales": scales}, format="dcp")
    assert list(tmp_path.iterdir()) == []
