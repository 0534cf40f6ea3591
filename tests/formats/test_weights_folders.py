"""Hugging Face's folders of weights, in one process."""

import json
import shutil
from pathlib import Path

import fsspec
import optstate
import pytest
import torch
from common import assert_same
from conftest import optstate as command
from formats.weights import INDEX, Tiny, read_folder, untied, write_folder
from safetensors import safe_open

FIRST = "model-00001-of-00002.safetensors"


def loaded(path, **options):
    model = Tiny(seed=1)
    optstate.Checkpoint(model=model).load(path, **options)
    return model.state_dict()


def edit_index(edit):
    index = json.loads(Path("folder", INDEX).read_text())
    edit(index["weight_map"])
    Path("folder", INDEX).write_text(json.dumps(index))


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("count", [1, 3])
def test_a_folder_or_its_index_loads_also_through_the_links_of_the_hub_s_cache(name, count):
    write_folder("blobs", untied(Tiny()), count, name)
    Path("snapshot").mkdir()
    for i, file in enumerate(list(Path("blobs").iterdir())):
        Path("snapshot", file.name).symlink_to(".." / file.rename(f"blobs/{i}"))
    for path in ["snapshot", "snapshot/"] + [f"snapshot/{name}.index.json"] * (count > 1):
        assert_same(loaded(path), Tiny().state_dict())
        assert_same(optstate.read(path), untied(Tiny()))
    assert_same(loaded("snapshot", mode="map"), Tiny().state_dict())
    assert_same(optstate.read("snapshot", key="counts"), torch.arange(3))


def test_the_command_takes_a_folder_and_an_index():
    write_folder("folder", untied(Tiny()))
    assert "folder: huggingface" in command("inspect", "folder")
    assert "has no checksums" in command("verify", f"folder/{INDEX}")
    command("convert", "folder", "one.pt")
    assert_same(torch.load("one.pt"), untied(Tiny()))
    assert command("diff", "one.pt", f"folder/{INDEX}") == "no differences\n"


def test_of_several_forms_a_load_takes_that_which_from_pretrained_would():
    forms = [(2, "pytorch_model.bin"), (1, "pytorch_model.bin")]
    for seed, form in enumerate([*forms, (2, "model.safetensors"), (1, "model.safetensors")], 2):
        write_folder("folder", untied(Tiny(seed)), *form)
        assert_same(loaded("folder"), Tiny(seed).state_dict())


def test_an_index_as_an_editor_saves_it_loads():
    write_folder("folder", untied(Tiny()))
    index = Path("folder", INDEX)
    index.write_text("\n" + index.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same(loaded(index), Tiny().state_dict())


BAD_FOLDERS = {
    f"in {FIRST}, the file is missing": lambda: Path("folder", FIRST).unlink(),
    f"in {FIRST}, .*truncated": lambda: Path("folder", FIRST).write_bytes(
        Path("folder", FIRST).read_bytes()[:-1]
    ),
    f"in {FIRST}, it is a Git LFS pointer": lambda: Path("folder", FIRST).write_text(
        "version https://git-lfs.github.com/spec/v1"
    ),
    f"embed.weight: is not in {FIRST}": lambda: edit_index(
        lambda files: files.update({"embed.weight": FIRST})
    ),
    "'../other/model.safetensors', outside": lambda: edit_index(
        lambda files: files.update(counts="../other/model.safetensors")
    ),
    "'/.*/other/model.safetensors', outside": lambda: edit_index(
        lambda files: files.update(counts=str(Path("other/model.safetensors").resolve()))
    ),
    f"in {INDEX}, it is JSON, and holds no": lambda: edit_index(lambda f: f.update(counts=INDEX)),
    "counts: has no file's name": lambda: edit_index(lambda files: files.update(counts=1)),
    "no weight_map": lambda: edit_index(dict.clear),
    "is not a JSON object": lambda: Path("folder", INDEX).write_text('{"weight_map": {"a'),
}


@pytest.mark.parametrize("message", BAD_FOLDERS)
def test_a_bad_folder_is_refused_with_its_cause_and_changes_nothing(message):
    write_folder("folder", untied(Tiny()))
    write_folder("other", untied(Tiny()), count=1)
    BAD_FOLDERS[message]()
    model = Tiny(seed=1)
    for path in ("folder", f"folder/{INDEX}"):
        with pytest.raises(optstate.Error, match=f"cannot load {path}(?s:.*){message}"):
            optstate.Checkpoint(model=model).load(path, allow_missing=True)
    assert_same(model.state_dict(), Tiny(seed=1).state_dict())


def test_a_model_on_the_meta_device_is_told_what_it_needs():
    write_folder("folder", untied(Tiny()))
    with pytest.raises(optstate.Error, match=r"call to_empty\(\) first"):
        optstate.Checkpoint(model=Tiny().to("meta")).load("folder")


def test_each_export_replaces_the_last_and_keeps_the_other_files():
    write_folder("folder", untied(Tiny()), count=3)
    others = {"config.json": "{}", "README.md": "mine", "adapter_model.safetensors": "mine"}
    for name, text in others.items():
        Path("folder", name).write_text(text)
    for seed, size in enumerate([100, 100, "0.1kb", "5GB", "1 MiB", 1], 1):
        optstate.export("folder", Tiny(seed), dtype=torch.bfloat16, max_shard_size=size)
        assert_same(read_folder("folder"), untied(Tiny(seed), torch.bfloat16))
        assert Path("folder", INDEX).exists() == (size not in ("5GB", "1 MiB"))
    assert {name: Path("folder", name).read_text() for name in others} == others


def test_shards_keep_to_their_size_and_have_checksums():
    optstate.export("new/folder", torch.compile(Tiny()), max_shard_size=100)
    sizes = []
    for i in range(1, 5):
        with safe_open(f"new/folder/model-{i:05}-of-00004.safetensors", "pt") as shard:
            assert shard.metadata()["format"] == "pt"
            sizes.append(sum(shard.get_tensor(key).nbytes for key in shard.keys()))  # noqa: SIM118
    assert sizes == [24, 264, 56, 72]
    damaged = Path("new/folder/model-00002-of-00004.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"x")
    with pytest.raises(optstate.Error, match=f"embed.weight: is damaged.*{damaged.name}"):
        loaded("new/folder")


def test_a_dict_is_exported_whatever_its_strides_and_only_ordinary_floats_are_cast():
    weights = {
        "large": torch.randn(700, 1001).t(),
        "scalar": torch.tensor(0.1, dtype=torch.float64),
        "empty": torch.zeros(0, 2),
        "mask": torch.tensor([True, False, True]),
        "quantized": torch.ones(3).to(torch.float8_e4m3fn),
    }
    optstate.export("folder", weights, dtype=torch.float16)
    cast = {name: weights[name].half() for name in ("large", "scalar", "empty")}
    assert_same(read_folder("folder"), weights | cast)


def test_an_export_replaces_a_link_and_not_what_it_points_at():
    write_folder("blobs", untied(Tiny()), count=1)
    Path("snapshot").mkdir()
    Path("snapshot/model.safetensors").symlink_to("../blobs/model.safetensors")
    optstate.export("snapshot", Tiny(seed=2))
    assert_same(read_folder("snapshot"), untied(Tiny(seed=2)))
    assert_same(read_folder("blobs"), untied(Tiny()))


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ({"w": torch.ones(2).to_sparse()}, {}, "w: .*only dense tensors"),
        ({"w": torch.ones(2, device="meta")}, {}, "w: is on the meta device"),
        ({"w": torch.ones(2, dtype=torch.complex128)}, {}, "w: has the dtype complex128"),
        ({"w": 1}, {}, "w: is no tensor"),
        ({}, {}, "no tensors"),
        ({"w": torch.ones(2)}, {"dtype": torch.int8}, "dtype is int8, expected float16"),
        ({"w": torch.ones(2)}, {"max_shard_size": "large"}, "'large', expected bytes"),
        ({"w": torch.ones(2)}, {"max_shard_size": 0}, "must be positive"),
        ({"w": torch.ones(2)}, {"progress": lambda *_: False}, "cancelled"),
    ],
)
def test_a_refused_export_leaves_the_old_weights(weights, options, message):
    optstate.export("folder", Tiny(), max_shard_size=100)
    with pytest.raises(optstate.Error, match=message):
        optstate.export("folder", weights, **options)
    assert_same(read_folder("folder"), untied(Tiny()))


def test_a_folder_goes_into_a_store_and_out_again():
    for seed in (2, 3):
        optstate.export("memory://weights", Tiny(seed), max_shard_size=100)
    assert_same(loaded("memory://weights"), Tiny(3).state_dict())
    fsspec.filesystem("memory").get("/weights", "folder", recursive=True)
    assert_same(read_folder("folder"), untied(Tiny(3)))


@pytest.mark.parametrize("source", ["run.optstate", "run.pt", "run.safetensors"])
def test_the_command_exports_a_run_s_model(source):
    model = Tiny()
    optimizer = torch.optim.AdamW(model.parameters())
    optstate.Checkpoint(model=model, optimizer=optimizer, progress={"step": 1}).save(source)
    options = ["--to", "huggingface", "--dtype", "bfloat16", "--max-shard-size", "100"]
    for key in (["--key", "model"], []):
        assert "needs the model's config.json" in command("convert", source, "out", *options, *key)
        assert_same(read_folder("out"), untied(model, torch.bfloat16))


def test_the_command_recasts_a_folder_with_its_config():
    weights = {"old.w": torch.randn(900, 700), "old.b": torch.randn(3)}
    write_folder("folder", weights)
    Path("folder/config.json").write_text('{"torch_dtype": "float32", "limit": Infinity}')
    shutil.copytree("folder", "same")
    options = ["--to", "HuggingFace", "--dtype", "float16", "--rename", "old=new"]
    for source, target in (("folder", "out"), ("same", "same")):
        assert command("convert", source, target, *options) == ""
        assert_same(read_folder(target), {f"new{k[3:]}": t.half() for k, t in weights.items()})
        config = Path(target, "config.json").read_text()
        assert config == '{"torch_dtype": "float16", "limit": Infinity}'


def test_the_command_asks_which_weights_and_refuses_options_that_do_not_fit():
    optstate.Checkpoint(model=Tiny(), ema=Tiny(1)).save("run")
    to = ["convert", "run", "out", "--to", "huggingface"]
    assert "with --key: model, ema" in command(*to, status=1)
    assert "a size such as 5GB" in command(*to, "--max-shard-size", "5 gigs", status=2)
    assert "for --to" in command("convert", "run", "out.pt", "--dtype", "float16", status=2)
    assert not Path("out").exists()
