"""Checks schemas against the packages that they describe. Run it with ./dev third-party."""

import importlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from common import assert_same, make_params, save_model, state_by_name, train
from conftest import driver, optstate
from optstate import read
from test_continue import assert_equal_values
from torch.distributed.checkpoint._extension import ZStandard


def stepped(package, name, params, **options):
    optimizer = getattr(importlib.import_module(package), name)(params.values(), **options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    train(optimizer, params, 3)
    state = optimizer.state_dict()
    state["param_groups"][0]["param_names"] = list(params)
    torch.save(state, "in.pt")
    return state


@pytest.mark.parametrize(
    ("kind", "package", "name", "options"),
    [
        ("prodigy", "prodigyopt", "Prodigy", {"slice_p": 5}),
        ("prodigy", "prodigyopt", "Prodigy", {"betas": (0, 0.9)}),
        ("schedule_free", "schedulefree", "AdamWScheduleFree", {}),
    ],
)
def test_example_schemas(kind, package, name, options):
    params = make_params() | {"zeros": torch.zeros(3, requires_grad=True)}
    state = stepped(package, name, params, **options)
    driver(kind, save_model(params), "in.pt", "out.pt", 0)
    assert_equal_values(state_by_name(torch.load("out.pt")["optimizer"]), state_by_name(state))


@pytest.mark.parametrize(
    ("kind", "package", "name"),
    [
        ("lion", "lion_pytorch", "Lion"),
        ("adam8bit", "bitsandbytes.optim", "Adam8bit"),
        ("rowwiseadagrad", "rowwise_adagrad", "RowWiseAdagrad"),
    ],
)
def test_shipped_schemas(kind, package, name):
    params = make_params(torch.optim.Muon) | {"large": torch.randn(100, 50, requires_grad=True)}
    stepped(package, name, params)
    assert f"follows the rules of {kind}" in optstate("verify", "in.pt", "--optimizer", kind)
    assert "loaded 4 items" in driver(kind, save_model(params), "in.pt", "out.pt", 0)


def test_a_dcp_directory_that_zstandard_compressed_reads():
    state = {"large": torch.randn(700_000), "zeros": torch.zeros(30_000_000), "plain": [1, "text"]}
    dcp.save(state, storage_writer=dcp.FileSystemWriter("dcp", _extensions=[ZStandard()]))
    assert_same(read("dcp"), state)
