"""DCP directories that one process writes and reads."""

import dataclasses
import io
import pickle
import subprocess
from collections import Counter
from pathlib import Path

import optstate as optstate_module
import pytest
import torch
import torch.distributed.checkpoint as dcp
from common import assert_same, trained
from conftest import optstate
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def varied():
    torch.manual_seed(0)
    return {
        "tensors": {
            "transposed": torch.randn(5, 3).t(),
            "half": torch.randn(4).bfloat16(),
            "none": torch.zeros(0, 2),
            "one": torch.tensor(3),
        },
        "list": [{"a.b": torch.ones(2)}, {"c": (1, 2.5)}],
        "plain": [1, None, "text"],
    }


def rewrite_metadata(edit):
    metadata = pickle.loads(Path("dcp/.metadata").read_bytes())
    edit(metadata)
    Path("dcp/.metadata").write_bytes(pickle.dumps(metadata))


def test_values_cross_in_both_directions():
    dcp.save(varied(), checkpoint_id="dcp")
    optstate("convert", "dcp", "read.pt")
    assert_same(torch.load("read.pt"), varied())
    optstate("convert", "read.pt", "written", "--to", "dcp")
    dcp_to_torch_save("written", "back.pt")
    assert_same(dict(torch.load("back.pt")), varied())
    refusal = optstate("convert", "read.pt", "written", "--to", "dcp", status=1)
    assert "already holds a DCP checkpoint" in refusal


def test_save_writes_what_dcp_loads_also_over_an_older_checkpoint():
    module = pytest.importorskip("optstate")
    model, other = torch.nn.Linear(2, 3), torch.nn.Linear(2, 3)
    for source in (other, model):
        module.Checkpoint().add("model", source).save("dcp", format="dcp")
    dcp.load({"model": other.state_dict()}, checkpoint_id="dcp")
    assert_same(other.state_dict(), model.state_dict())


def test_a_large_tensor_is_written_in_chunks():
    torch.save({"w": torch.arange(5001 * 4000, dtype=torch.int32).view(5001, -1)}, "large.pt")
    optstate("convert", "large.pt", "dcp", "--to", "dcp")
    assert len(dcp.FileSystemReader("dcp").read_metadata().state_dict_metadata["w"].chunks) > 1
    target = {"w": torch.zeros(5001, 4000, dtype=torch.int32)}
    dcp.load(target, checkpoint_id="dcp")
    assert_same(target, torch.load("large.pt"))
    optstate("convert", "dcp", "merged.safetensors")
    assert optstate("diff", "merged.safetensors", "dcp") == "no differences\n"
    assert optstate("diff", "merged.safetensors", "large.pt") == "no differences\n"


def test_an_optimizer_with_no_state_and_metadata_for_each_rank_are_read():
    dcp.save({"optim": trained(steps=0)[1].state_dict()}, checkpoint_id="dcp")
    Path("dcp/.metadata").rename("dcp/__0.metadata")
    assert "adamw, 1 group, 4 parameters, 0 with state" in optstate("inspect", "dcp")


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "{here}/outside", ""])
def test_a_file_name_cannot_leave_the_directory(name):
    dcp.save(varied(), checkpoint_id="dcp")
    Path("dcp/a").mkdir()
    Path("dcp/__0_0.distcp").rename("outside")

    def point_outside(metadata):
        for place in metadata.storage_data.values():
            place.relative_path = name.format(here=Path.cwd())

    rewrite_metadata(point_outside)
    assert "outside its directory" in optstate("verify", "dcp", status=1)


class ZstdByCommand:
    """As DCP's ZStandard, which needs a package. third_party.py tests that one."""

    def __init__(self, change=lambda frames: frames):
        self.change = change

    def get_descriptor(self):
        return "stream.zstd/1"

    def transform_to(self, output):
        change = self.change

        class Writer(io.BytesIO):
            def close(self):
                content = self.getvalue()
                halves = content[:1000], content[1000:]  # Each flush ends a frame.
                frames = (subprocess.check_output(["zstd"], input=half) for half in halves)
                output.write(change(b"".join(frames)))
                output.close()
                super().close()

        return Writer()


def save_with_zstd(state, *change):
    writer = dcp.FileSystemWriter("dcp", _extensions=[ZstdByCommand(*change)])
    dcp.save(state, storage_writer=writer)


def test_a_directory_that_was_compressed_with_zstd_loads():
    model, other = torch.nn.Linear(700, 700), torch.nn.Linear(700, 700)
    save_with_zstd({**varied(), "model": model.state_dict()})
    assert_same(optstate_module.read("dcp", key="tensors"), varied()["tensors"])
    assert optstate_module.read("dcp", key="plain") == varied()["plain"]
    with pytest.warns(UserWarning, match="not mapped"):
        optstate_module.Checkpoint(model=other).load("dcp", mode="map", allow_unexpected=True)
    assert_same(other.state_dict(), model.state_dict())
    optstate("convert", "dcp", "a.optstate", "--key", "model")
    assert_same(optstate_module.read("a.optstate"), dict(model.state_dict()))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda frames: frames[:-5], "is truncated"),
        (lambda frames: frames[:5000] + b"flip" + frames[5004:], "is damaged"),
        (lambda _: subprocess.check_output(["zstd"], input=bytes(80 << 20)), "holds over"),
    ],
)
def test_a_zstd_stream_that_is_damaged_or_far_too_long_is_refused(change, cause):
    save_with_zstd({"w": torch.randn(4000)}, change)
    said = optstate("verify", "dcp", status=1)
    assert f"in __0_0.distcp, the zstd stream at byte 0 {cause}" in said


def test_gaps_damage_and_other_encodings_name_their_cause():
    dcp.save({"w": torch.arange(4000.0)}, checkpoint_id="dcp")
    data = Path("dcp/__0_0.distcp")
    content = data.read_bytes()
    data.write_bytes(content[:5000] + b"x" + content[5001:])
    assert "w: is damaged" in optstate("verify", "dcp", status=1)
    data.write_bytes(content[:-1])
    assert "in __0_0.distcp, the file is truncated" in optstate("verify", "dcp", status=1)
    data.unlink()
    assert "in __0_0.distcp, the file is missing" in optstate("verify", "dcp", status=1)

    data.write_bytes(content)

    def encrypt(metadata):
        for index, place in metadata.storage_data.items():
            metadata.storage_data[index] = dataclasses.replace(
                place, transform_descriptors=["stream.rot13/1"]
            )

    rewrite_metadata(encrypt)
    assert "written through stream.rot13/1" in optstate("verify", "dcp", status=1)
    data.unlink()
    rewrite_metadata(lambda metadata: setattr(metadata.state_dict_metadata["w"], "size", (4001,)))
    assert "w: has chunks with a gap" in optstate("inspect", "dcp", status=1)
    Path("dcp/.metadata").unlink()
    assert "no checkpoint in it" in optstate("inspect", "dcp", status=1)
    data.write_bytes(content)
    assert "no checkpoint's manifest" in optstate("inspect", "dcp", status=1)


def test_a_counter_is_written_as_stock_dcp_enters_it_and_comes_back_a_counter():
    def state(milestones):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        return {"schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones)}

    optstate_module.Checkpoint(**state([2, 4, 4])).save("dcp", format="dcp")
    stock, ours = state([2, 4]), state([9])
    dcp.load(stock, checkpoint_id="dcp")
    assert stock["schedule"].milestones["4"] == 2
    optstate_module.Checkpoint(**ours).load("dcp", allow_changes=["schedule"])
    assert ours["schedule"].milestones == Counter([2, 4, 4])

    tree = {"none": Counter(), "list": [Counter("aab"), 1], "nested": Counter({1: Counter([2])})}
    optstate_module.write("tree", tree, format="dcp")
    assert repr(sorted(optstate_module.read("tree").items())) == repr(sorted(tree.items()))
