"""add(..., key=) says where an entry lies in a file of another program."""

import optstate
import pytest
import torch
import torch.distributed.checkpoint as dcp
from common import assert_same
from formats.weights import Tiny, untied, write_folder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def keyed(model, progress):
    return optstate.Checkpoint().add("model", model, key="").add("progress", progress, key="train")


def test_weights_at_the_top_level_load_beside_other_entries_which_must_all_be_accounted_for():
    saved = {**Tiny().state_dict(), "train": {"step": 2}, "loader": {"at": 5}}
    dcp.save(saved, checkpoint_id="dcp")
    torch.save(saved, "run.pt")
    for path in ("dcp", "run.pt"):
        model, progress = Tiny(seed=1), {"step": 0}
        with pytest.raises(optstate.Error, match="loader: in the file, but not in the checkpoint"):
            keyed(model, progress).load(path)
        keyed(model, progress).load(path, skip=["loader"])
        assert_same((model.state_dict(), progress), (Tiny().state_dict(), {"step": 2}))
        model, progress = Tiny(seed=1), {"step": 0}
        keyed(model, progress).load_entry(path, "model")
        assert_same((model.state_dict(), progress), (Tiny().state_dict(), {"step": 0}))


def test_the_only_module_that_a_file_lacks_needs_no_key_for_the_top_level():
    dcp.save({**Tiny().state_dict(), "train": {"step": 2}}, checkpoint_id="dcp")
    model, train = Tiny(seed=1), {"step": 0}
    with pytest.raises(optstate.Error, match="model: not in the file"):
        optstate.Checkpoint(model=model, ema=Tiny(), train=train).load("dcp")
    optstate.Checkpoint(model=model, train=train).load("dcp")
    assert_same((model.state_dict(), train), (Tiny().state_dict(), {"step": 2}))


def test_a_whole_run_starts_from_a_folder_of_weights():
    write_folder("folder", untied(Tiny()))
    model = Tiny(seed=1)
    checkpoint = optstate.Checkpoint().add("model", model, key="")
    checkpoint.add("optimizer", torch.optim.AdamW(model.parameters()))
    with pytest.raises(optstate.Error, match="optimizer: not in the file"):
        checkpoint.load("folder")
    checkpoint.load("folder", allow_missing=True)
    assert_same(model.state_dict(), Tiny().state_dict())


@pytest.mark.parametrize("format", ["optstate", "torch", "safetensors", "dcp"])
def test_a_checkpoint_with_keys_loads_what_it_saved(format):
    keyed(Tiny(), {"step": 2}).save_async("run", format=format).wait()
    names = {"model", "progress"} if format == "optstate" else {*Tiny().state_dict(), "train"}
    assert set(optstate.read("run")) == names
    model, progress = Tiny(seed=1), {"step": 0}
    keyed(model, progress).load("run")
    assert_same((model.state_dict(), progress), (Tiny().state_dict(), {"step": 2}))


def test_a_key_wins_over_the_name_and_one_that_leads_nowhere_is_refused():
    torch.save({"model": Tiny(2).state_dict(), "ema": [Tiny(3).state_dict()]}, "run.pt")
    model = Tiny()
    optstate.Checkpoint().add("model", model, key="ema.0").load("run.pt", allow_unexpected=True)
    assert_same(model.state_dict(), Tiny(3).state_dict())
    with pytest.raises(optstate.Error, match="nothing at the key 'emma'"):
        optstate.Checkpoint().add("model", model, key="emma").load("run.pt", allow_unexpected=True)


def test_a_save_refuses_two_entries_at_one_key():
    with pytest.raises(optstate.Error, match="two entries would lie at the key 'counts'"):
        optstate.Checkpoint(counts={"a": 1}).add("model", Tiny(), key="").save("run.pt")


@pytest.mark.parametrize("format_", ["torch", "safetensors", "dcp"])
def test_a_dotted_key_is_saved_as_nested_dicts(format_):
    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.randn(2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        values = {"outer": {"n": seed}, "inner": {"n": -seed}}
        checkpoint = optstate.Checkpoint().add("model", model, key="app.nets.model")
        checkpoint.add("optimizer", optimizer, key="app.optim")
        checkpoint.add("inner", values["inner"], key="outer.inner").add("outer", values["outer"])
        return checkpoint, lambda: [
            model.bias.tolist(),
            optimizer.state[model.bias]["exp_avg"].tolist(),
            optimizer.state[model.weight]["exp_avg"].tolist(),
            values,
        ]

    (saved, expected), (loaded, found) = build(1), build(2)
    saved.save("run", format=format_)
    tree = optstate.read("run")
    assert sorted(tree["app"]) == ["nets", "optim"]
    assert sorted(tree["app"]["nets"]["model"]) == ["bias", "weight"]
    assert (tree["outer"], tree["outer.inner"]) == ({"n": 1}, {"n": -1})
    loaded.load("run")
    assert found() == expected()
