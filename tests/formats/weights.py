"""A small language model, and folders of its weights as other programs write and read them."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

INDEX = "model.safetensors.index.json"


class Tiny(nn.Module):
    def __init__(self, seed=0, width=6):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, width)
        self.layers = nn.Sequential(nn.Linear(width, 2), nn.Linear(2, width))
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("counts", torch.arange(3) + seed)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


def untied(model, dtype=None):
    """Its weights as a folder holds them."""
    state = {name: t for name, t in model.state_dict().items() if name != "head.weight"}
    return {k: t.to(dtype) if dtype and t.is_floating_point() else t for k, t in state.items()}


def write_folder(folder, weights, count=2, name="model.safetensors"):
    save = save_file if name.endswith(".safetensors") else torch.save
    Path(folder).mkdir(exist_ok=True)
    if count == 1:
        return save(weights, f"{folder}/{name}")
    shards = [name.replace(".", f"-{i + 1:05}-of-{count:05}.") for i in range(count)]
    files = {key: shards[i % count] for i, key in enumerate(weights)}
    for shard in shards:
        save({key: weights[key] for key in files if files[key] == shard}, f"{folder}/{shard}")
    Path(folder, f"{name}.index.json").write_text(json.dumps({"weight_map": files}, indent=2))


def read_folder(folder):
    """As from_pretrained() does. It also checks that there is nothing else of ours."""
    names = {path.name for path in Path(folder).glob("*") if path.name.startswith(("model", "."))}
    if "model.safetensors" in names:
        assert names == {"model.safetensors"}
        return load_file(f"{folder}/model.safetensors")
    index = json.loads(Path(folder, INDEX).read_text())
    shards = {name: load_file(f"{folder}/{name}") for name in set(index["weight_map"].values())}
    assert names == {INDEX, *shards}
    assert sum(map(len, shards.values())) == len(index["weight_map"])
    weights = {key: shards[name][key] for key, name in index["weight_map"].items()}
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in weights.values())
    return weights
