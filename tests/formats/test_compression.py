"""compress=True from Python and on the command line. compression_test.cpp has the format's side."""

import hashlib
import io
import json
import struct
import subprocess
from pathlib import Path

import optstate
import pytest
import torch
from common import assert_same
from conftest import optstate as command


def varied():
    torch.manual_seed(0)
    floats = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn)
    odd = torch.tensor([0.0, -0.0, float("inf"), float("nan"), 1e-42]).repeat(20_000)
    return {
        "large": {str(dtype): torch.randn(300_001).to(dtype) for dtype in floats},
        "small": {f"{dtype} {i}": torch.randn(999).to(dtype) for dtype in floats for i in range(9)},
        "other": {
            "complex": torch.randn(70_000, dtype=torch.complex64),
            "odd": odd,
            "mask": torch.rand(300_000) < 0.1,
            "transposed": torch.randn(300, 400).t(),
            "small transposed": torch.randn(30, 40).t(),
            "empty": torch.zeros(0, 3),
        },
        "step": 7,
    }


def size_of(path):
    return Path(path).stat().st_size


def test_every_dtype_comes_back_bit_for_bit_from_a_file_and_from_a_stream():
    optstate.write("a.optstate", varied(), compress=True)
    assert_same(optstate.read("a.optstate"), varied())
    assert_same(optstate.read("a.optstate", key="small"), varied()["small"])
    stream = io.BytesIO()
    optstate.write(stream, varied(), compress=True)
    assert stream.getvalue() == Path("a.optstate").read_bytes()
    assert_same(optstate.read(io.BytesIO(stream.getvalue()), verify_payload=False), varied())


@pytest.mark.parametrize(
    ("dtype", "most"), [(torch.float32, 0.86), (torch.bfloat16, 0.70), (torch.complex64, 0.86)]
)
def test_floats_shrink_by_what_their_exponents_spare(dtype, most):
    tensor = torch.randn(1 << 20, dtype=dtype)
    optstate.write("a.optstate", tensor, compress=True)
    assert size_of("a.optstate") < most * tensor.nbytes


@pytest.mark.parametrize("tree", [{"step": 1}, {"noise": torch.randint(256, (3 << 20,)).byte()}])
def test_what_does_not_shrink_is_stored_as_it_is(tree):
    optstate.write("plain.optstate", tree)
    optstate.write("a.optstate", tree, compress=True)
    assert Path("a.optstate").read_bytes()[20:] == Path("plain.optstate").read_bytes()[20:]
    assert_same(optstate.read("a.optstate"), tree)


def test_a_chunk_is_laid_out_as_the_manual_says():
    tensor = torch.randn(1 << 16)
    optstate.write("a.optstate", tensor, compress=True)
    chunk = Path("a.optstate").read_bytes()[4096:]
    frame_size, width = struct.unpack_from("<II", chunk, 8)
    frame_at = 16 + tensor.nbytes - tensor.nbytes // width
    frame = chunk[frame_at : frame_at + frame_size]
    last_rows = subprocess.run(["zstd", "-d"], input=frame, capture_output=True, check=True).stdout
    rows = [
        torch.frombuffer(bytearray(part), dtype=torch.uint8).view(-1, count, 16 // width, width)
        for part, count in ((chunk[16:frame_at], width - 1), (last_rows, 1))
    ]
    groups = torch.cat(rows, dim=1)
    for r in range(width - 1):
        groups[:, r, :, -1], groups[:, -1, :, r] = rows[1][:, 0, :, r], rows[0][:, r, :, -1]
    assert_same(groups.flatten().view(torch.float32), tensor)


def test_map_reads_a_compressed_file_and_says_so():
    model = torch.nn.Linear(300, 300)
    optstate.Checkpoint(model=model).save("a.optstate", compress=True)
    with pytest.warns(UserWarning, match="compressed, so its tensors were read"):
        assert_same(optstate.read("a.optstate", mode="map")["model"]["bias"], model.bias.detach())
    other = torch.nn.Linear(300, 300)
    with pytest.warns(UserWarning, match="compressed, so its tensors were read"):
        optstate.Checkpoint(model=other).load("a.optstate", mode="map")
    assert_same(other.state_dict(), model.state_dict())


def test_a_directory_compresses_all_its_saves_or_one_and_still_sees_what_is_not_finite():
    model = torch.nn.Linear(300, 300)
    checkpoint = optstate.Checkpoint(model=model)
    with optstate.CheckpointDirectory("run", keep_last=9) as directory:
        directory.save(1, checkpoint)
        directory.save(2, checkpoint, compress=True)
    expected = hashlib.sha256(model.weight.detach().numpy()).digest()
    with optstate.CheckpointDirectory("run", keep_last=9, compress=True) as directory:
        directory.save_async(3, checkpoint, score=0.5)
        model.weight.data[5, 5] = float("nan")
        directory.save(4, checkpoint)
        plain, *packed = (size_of(directory.path_of(step)) for step in (1, 2, 3, 4))
        assert max(packed) < 0.9 * plain
        assert directory.scores() == {3: 0.5}
    with pytest.warns(UserWarning, match="step 4: .* not finite"):
        assert optstate.CheckpointDirectory("run").resume(checkpoint).step == 3
    assert hashlib.sha256(model.weight.detach().numpy()).digest() == expected


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_other_formats_refuse_to_be_compressed(name):
    with pytest.raises(optstate.Error, match="only optstate's own format can be compressed"):
        optstate.write(name, {"w": torch.ones(3)}, compress=True)
    optstate.write("a.optstate", {"w": torch.ones(3)})
    assert "for an .optstate file" in command("convert", "a.optstate", name, "--compress", status=2)
    assert not Path(name).exists()


def test_the_commands_write_read_and_check_compressed_files():
    optstate.write("plain.optstate", varied())
    optstate.write("expected.optstate", varied(), compress=True)
    command("convert", "plain.optstate", "a.optstate", "--compress")
    assert Path("a.optstate").read_bytes() == Path("expected.optstate").read_bytes()
    assert "optstate, compressed to " in command("inspect", "a.optstate", "--stats")
    assert json.loads(command("inspect", "a.optstate", "--json"))["compressed"]
    assert "compressed" not in command("inspect", "plain.optstate")
    assert "all checksums match" in command("verify", "a.optstate")
    command("diff", "a.optstate", "plain.optstate")
    for name in ("b.optstate", "b.pt", "b.safetensors"):
        command("convert", "a.optstate", name)
        assert_same(optstate.read(name), varied())
    assert Path("b.optstate").read_bytes() == Path("plain.optstate").read_bytes()

    content = bytearray(Path("a.optstate").read_bytes())
    content[100_000] ^= 1
    Path("a.optstate").write_bytes(content)
    assert "torch.float64" in (said := command("verify", "a.optstate", status=1))
    assert "is damaged: the checksum of bytes" in said
