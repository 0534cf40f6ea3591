"""`convert --to libtorch`. torch.jit.load is the reader behind torch::load."""

import optstate
import pytest
import torch
from conftest import optstate as command
from torch import nn


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="this PyTorch cannot open an archive")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_python_run_gives_an_archive_with_every_submodule():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.BatchNorm1d(4), nn.Tanh()).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    optstate.Checkpoint(model=model, optimizer=optimizer).save("run.optstate")
    refusal = command("convert", "run.optstate", "model.pt", "--to", "libtorch", status=1)
    assert "holds the tensors of one module" in refusal
    assert "--key" in refusal

    command("convert", "run.optstate", "model.pt", "--to", "libtorch", "--key", "model")
    archive = torch.jit.load("model.pt")
    assert sorted(name for name, _ in archive.named_children()) == ["0", "1", "2", "3"]
    torch.testing.assert_close(archive.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"w": torch.ones(2).to(torch.float8_e4m3fn)}, "which libtorch's archive cannot hold"),
        ({"a": torch.ones(2), "a.b": torch.ones(2)}, "both a tensor's and a submodule's"),
    ],
)
def test_what_torch_load_could_not_read_is_refused(tensors, cause):
    with pytest.raises(optstate.Error, match=cause):
        optstate.write("model.pt", tensors, format="libtorch")


def test_an_archive_loads_whose_root_has_a_tensor_and_children_without_any():
    def build():
        bare = {"act": nn.ReLU(), "deep": nn.Sequential(nn.Tanh())}
        model = nn.ModuleDict({"fc": nn.Linear(2, 2), **bare})
        model.scale = nn.Parameter(torch.randn(2))
        return model

    saved, loaded = build(), build()
    optstate.Checkpoint(model=saved).save("model.pt", format="libtorch")
    optstate.Checkpoint(model=loaded).load("model.pt")
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
