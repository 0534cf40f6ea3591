"""Files that other programs write load exactly, or are refused with the cause."""

import json
import struct
import sys
import types
import zipfile
from pathlib import Path

import optstate
import pytest
import torch
import torch.distributed.checkpoint as dcp
from common import assert_same, make_params, train, trained
from conftest import optstate as command
from torch import optim


class Reduced:
    def __init__(self, *call):
        self.call = call

    def __reduce_ex__(self, protocol):
        return self.call


def test_every_plain_way_to_rebuild_a_tensor_is_read():
    values = torch.arange(6.0).view(2, 3)
    marked, parameter = values.clone(), torch.nn.Parameter(values.clone())
    marked.is_static = parameter.is_static = True
    utils = torch._utils
    rebuilt = {
        "attributes": marked,
        "parameter": parameter,
        "from numpy": Reduced(
            utils._rebuild_device_tensor_from_numpy, (values.numpy(), torch.float32, "xla:0", False)
        ),
        "from the cpu": Reduced(
            utils._rebuild_device_tensor_from_cpu_tensor, (values, torch.float32, "xla:0", False)
        ),
    }
    torch.save(rebuilt, "in.pt")
    command("convert", "in.pt", "out.pt")
    assert_same(torch.load("out.pt"), dict.fromkeys(rebuilt, values))


@pytest.mark.parametrize(
    ("tensor", "name"),
    [(torch.ones(2, device="meta"), "meta"), (torch.eye(2).to_sparse_csr(), "sparse")],
    ids=["meta", "csr"],
)
def test_other_tensors_are_refused_by_name(tensor, name):
    torch.save({"entry": {"odd": tensor}}, "in.pt")
    with pytest.raises(optstate.Error, match=f"odd.*{name}"):
        optstate.Checkpoint().add("entry", {"odd": torch.ones(2)}).load("in.pt")


@pytest.mark.parametrize("is_ours", [False, True])
@pytest.mark.parametrize(
    ("source", "options", "target"),
    [
        (optim.RAdam, {}, optim.Adam),
        (optim.RAdam, {}, optim.AdamW),
        (optim.Adam, {"weight_decay": 0.1}, optim.AdamW),
    ],
)
def test_a_near_relative_s_file_is_refused_naming_both(source, options, target, is_ours):
    saved = trained(source, **options)[1]
    optstate.save("in.pt", saved) if is_ours else torch.save(saved.state_dict(), "in.pt")
    with pytest.raises(
        optstate.Error, match=rf"\b{source.__name__.lower()}\b.*\b{target.__name__.lower()}\b"
    ):
        optstate.load("in.pt", trained(target)[1])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_ours", [False, True])
def test_integer_keys_cross_dcp(is_ours):
    def build():
        params = make_params()
        optimizer = optim.SGD(params.values(), 1e-3)
        return optimizer, params, optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])

    scheduler = build()[2]
    if is_ours:
        optstate.Checkpoint().add("scheduler", scheduler).save("dcp", format="dcp")
    else:
        dcp.save({"scheduler": scheduler}, checkpoint_id="dcp")
    optimizer, params, scheduler = build()
    optstate.Checkpoint().add("scheduler", scheduler).load("dcp")
    train(optimizer, params, 5, scheduler)
    assert scheduler.get_last_lr() == pytest.approx([1e-5])


def test_a_safetensors_dtype_that_libtorch_lacks_spoils_only_its_tensor():
    header = json.dumps(
        {
            "packed": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]},
            "nibbles": {"dtype": "F4", "shape": [2, 1], "data_offsets": [3, 4]},
            "weight": {"dtype": "F32", "shape": [1, 1], "data_offsets": [4, 8]},
        }
    ).encode()
    Path("in").write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<4xf", 2.5))
    model = torch.nn.Linear(1, 1, bias=False)
    checkpoint = optstate.Checkpoint().add("model", model)
    checkpoint.load("in", allow_unexpected=True)
    assert model.weight.item() == 2.5
    model.register_buffer("packed", torch.zeros(3, dtype=torch.uint8))
    with pytest.raises(optstate.Error, match="packed.*F6_E2M3"):
        checkpoint.load("in", allow_unexpected=True)


@pytest.fixture
def foreign(monkeypatch):
    """Makes an object that pickles as one of a package's that is not installed."""

    def make(module, name, **attributes):
        for each in (module.partition(".")[0], module):
            monkeypatch.setitem(sys.modules, each, sys.modules.get(each) or types.ModuleType(each))
        cls = vars(sys.modules[module]).setdefault(name, type(name, (), {"__module__": module}))
        made = cls()
        vars(made).update(attributes)
        return made

    return make


def test_an_omegaconf_list_among_options_reads_as_a_list_unless_it_interpolates(foreign):
    def save(*values):
        betas = foreign("omegaconf.listconfig", "ListConfig")
        betas._content = [
            foreign("omegaconf.nodes", "AnyNode", _val=value, _parent=betas) for value in values
        ]
        state = trained(optim.RAdam)[1].state_dict()
        state["param_groups"][0]["betas"] = betas
        torch.save(state, "in.pt")

    save(0.8, 0.95)
    assert optstate.read("in.pt")["param_groups"][0]["betas"] == [0.8, 0.95]
    command("convert", "in.pt", "out.pt")
    assert list(torch.load("out.pt")["param_groups"][0]["betas"]) == [0.8, 0.95]
    save(0.8, "${beta}")
    assert "betas is <omegaconf" in command("convert", "in.pt", "out.pt", status=1)


def test_a_libtorch_module_s_children_load_under_dotted_names():
    def archived(module):
        children = {name: archived(child) for name, child in module.named_children()}
        return dict(module.named_parameters(recurse=False)) | children

    def build():
        inner = torch.nn.Sequential(torch.nn.Linear(3, 1))
        return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU(), inner)

    saved, live = build(), build()
    torch.save(archived(saved), "net.pt")
    optstate.Checkpoint().add("model", live).load("net.pt")
    assert_same(live.state_dict(), saved.state_dict())


def test_a_module_s_own_dict_is_not_taken_for_a_child():
    class Counting(torch.nn.Linear):
        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    live = Counting(1, 1, bias=False)
    live.extra = {"seen": torch.zeros(2)}
    saved = {"weight": torch.ones(1, 1), "_extra_state": {"seen": torch.ones(2)}}
    torch.save({"model": saved}, "in.pt")
    optstate.Checkpoint().add("model", live).load("in.pt")
    assert live.extra["seen"].tolist() == [1, 1]


def test_a_zip_of_checkpoints_names_them():
    with zipfile.ZipFile("ppo.zip", "w") as file:
        for name in ("data", "policy.pth", "policy.optimizer.pth"):
            file.writestr(name, "x")
    error = command("inspect", "ppo.zip", status=1)
    assert "unzip it, and name one of policy.pth, policy.optimizer.pth" in error
