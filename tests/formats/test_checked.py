"""Formats with no checksums or strides of their own get ours, and stay open to stock code."""

import json
import pickle
import struct
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from common import assert_same
from conftest import ROOT
from conftest import optstate as command
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

optstate = pytest.importorskip("optstate")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
OLD = ROOT / "tests/compatibility/other-formats-0.2.0"


def small():
    return {"run": {"w": torch.arange(6.0).view(2, 3).t(), "step": torch.tensor(3), "lr": 0.5}}


def flip(path, offset, bit=1):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ bit]))


@pytest.mark.parametrize(
    ("format", "file"), [("safetensors", "a"), ("dcp", "a/.metadata"), ("dcp", "a/__0_0.distcp")]
)
def test_no_flipped_bit_changes_what_is_read(format, file):
    optstate.write("a", small(), format=format)
    codes = set()
    for offset in range(Path(file).stat().st_size):
        flip(file, offset, 1 << offset % 8)
        try:
            assert_same(optstate.read("a"), small(), f"after a flip at {offset}")
        except optstate.Error as error:
            codes.add(error.code)
        flip(file, offset, 1 << offset % 8)
    assert "damaged" in codes


def test_damage_in_a_large_safetensors_file_names_its_tensor_and_spares_the_others():
    tree = {"a": {"w": torch.arange(3_000_000.0)}, "b": {"w": torch.ones(5)}}
    optstate.write("a.safetensors", tree)
    assert "all checksums match" in command("verify", "a.safetensors")
    assert_same(safetensors.torch.load_file("a.safetensors")["a.w"], tree["a"]["w"])
    flip("a.safetensors", 5_000_000)
    assert "a: w: is damaged" in command("verify", "a.safetensors", status=1)
    assert_same(optstate.read("a.safetensors", key="b"), tree["b"])


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: {name: tensor + 1 for name, tensor in tensors.items()},
        lambda tensors: {name: tensor.half() for name, tensor in tensors.items()},
        lambda tensors: {name: tensor[:1] for name, tensor in tensors.items()},
        lambda tensors: {"w": tensors["w"]},
        lambda tensors: {**tensors, "more": torch.ones(2)},
    ],
    ids=["changed", "cast", "cut", "removed", "added"],
)
def test_safetensors_that_stock_code_rewrote_with_our_metadata_read_as_rewritten(edit):
    optstate.write("a.safetensors", {"w": torch.randn(3, 2).t(), "b": torch.ones(2)})
    with safetensors.safe_open("a.safetensors", "pt") as file:
        metadata = file.metadata()
    edited = edit(safetensors.torch.load_file("a.safetensors"))
    safetensors.torch.save_file(edited, "b.safetensors", metadata)
    assert_same(dict(sorted(optstate.read("b.safetensors").items())), dict(sorted(edited.items())))
    assert "has no checksums" in command("verify", "b.safetensors")


def test_dcp_metadata_that_stock_code_rewrote_is_read_unless_a_path_belies_its_key():
    optstate.write("a", small(), format="dcp")
    metadata = dcp.FileSystemReader("a").read_metadata()
    del metadata.state_dict_metadata["run.step"]
    Path("a/.metadata").write_bytes(pickle.dumps(metadata))
    assert list(optstate.read("a")["run"]) == ["w", "lr"]
    metadata.planner_data["run.lr"] = ("run", "ls")
    Path("a/.metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(optstate.Error, match="metadata, the key run.lr has the path of run.ls"):
        optstate.read("a")


@pytest.mark.parametrize("format", ["safetensors", "dcp"])
def test_the_order_of_dimensions_survives_and_stock_code_reads_the_values(format):
    columns = torch.randn(700, 900).t()
    channels = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    tensors = {"columns": columns, "channels": channels}
    optstate.write("a", tensors, format=format)
    command("convert", "a", "b.optstate")
    for found in (optstate.read("a"), optstate.read("a", mode="map"), optstate.read("b.optstate")):
        assert_same(found, tensors)
        assert [t.stride() for t in found.values()] == [columns.stride(), channels.stride()]
    if format == "dcp":
        dcp_to_torch_save("a", "stock.pt")
    stock = torch.load("stock.pt") if format == "dcp" else safetensors.torch.load_file("a")
    assert all(stock[name].equal(tensor) for name, tensor in tensors.items())


def test_a_sparse_tensor_with_column_major_indices_crosses_safetensors():
    indices = torch.tensor([[0, 1], [1, 0], [1, 2]]).t()
    sparse = torch.sparse_coo_tensor(indices, torch.arange(3.0), check_invariants=True)
    optstate.write("a.safetensors", {"s": sparse})
    command("convert", "a.safetensors", "b.optstate")
    assert command("diff", "a.safetensors", "b.optstate") == "no differences\n"
    assert optstate.read("a.safetensors")["s"].to_dense().equal(sparse.to_dense())


def test_a_tied_column_major_tensor_stays_one():
    tied = torch.randn(3, 2).t()
    optstate.write("a.safetensors", {"x": tied, "y": tied})
    found = optstate.read("a.safetensors")
    assert found["x"].data_ptr() == found["y"].data_ptr()


@pytest.mark.parametrize(
    ("dtype", "code", "shape"),
    [
        (torch.float4_e2m1fn_x2, "F4", [2, 16]),
        (torch.float8_e8m0fnu, "F8_E8M0", [2, 8]),
        (torch.float8_e4m3fnuz, "F8_E4M3FNUZ", [2, 8]),
        (torch.complex64, "C64", [2, 1]),
    ],
)
def test_newer_dtypes_have_their_own_codes(dtype, code, shape):
    tensor = torch.arange(16, dtype=torch.uint8).view(2, 8).view(dtype)
    optstate.write("a.safetensors", {"t": tensor})
    content = Path("a.safetensors").read_bytes()
    described = json.loads(content[8:-16])["t"]
    assert (described["dtype"], described["shape"]) == (code, shape)
    header = json.dumps({"t": described}).encode()
    Path("stock").write_bytes(struct.pack("<Q", len(header)) + header + content[-16:])
    for found in (optstate.read("a.safetensors")["t"], optstate.read("stock")["t"]):
        assert found.dtype == dtype
        assert found.view(torch.uint8).equal(tensor.view(torch.uint8))


@pytest.mark.parametrize("name", ["run.safetensors", "run-dcp"])
def test_files_of_0_2_0_load_without_our_checksums(name):
    found = optstate.read(OLD / name)["run"]
    assert (found["lr"], found["by_epoch"]) == (0.5, {3: "a"})
    assert_same(found["complex"], torch.tensor([1 + 2j, 3j]))
    assert_same(found["scale"].view(torch.uint8), torch.tensor([126, 128], dtype=torch.uint8))
    assert found["scale"].dtype == torch.float8_e8m0fnu


def nested(levels):
    return {"k": nested(levels - 1)} if levels else 1


@pytest.mark.parametrize(
    ("format", "make", "cause"),
    [
        ("dcp", lambda: nested(65), "more than 64 deep"),
        ("dcp", lambda: {1: {"a": 1}, "1": {"b": 2}}, "x.1: is the flat key of two values"),
        ("safetensors", lambda: torch.ones([1] * 64, dtype=torch.complex128), "64 dimensions"),
        ("safetensors", lambda: bytes(50_000_000), "more outside tensors"),
    ],
    ids=["depth", "keys", "rank", "header"],
)
def test_a_save_refuses_what_a_load_could_not_return(format, make, cause):
    with pytest.raises(optstate.Error, match=cause):
        optstate.write("a", {"x": make()}, format=format)
    assert not Path("a").exists()


@pytest.mark.parametrize("format", ["safetensors", "dcp"])
def test_what_is_just_within_the_caps_comes_back(format):
    tree = {"x": nested(64), "y": {"param_groups": [1]}}
    optstate.write("a", tree, format=format)
    assert optstate.read("a") == tree
