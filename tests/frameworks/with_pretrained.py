"""Folders to and from transformers. One test downloads a model. ./dev frameworks runs it."""

import hashlib
import json
from pathlib import Path

import huggingface_hub
import optstate
import pytest
import torch
import torch.distributed as dist
import transformers
from common import assert_same, bits_of
from processes import alone, on_ranks
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = torch.arange(100, 116).view(1, -1)
SMALL = {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def opened(folder, **options):
    model, found = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, use_kernels=False, **options
    )
    assert not any(found.values())
    return model


def logits(model):
    with torch.no_grad():
        return hashlib.sha256(bits_of(model.eval()(TOKENS).logits).numpy()).hexdigest()


def sharded_on_meta(folder):
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.tie_weights()  # transformers 5.0 leaves that out here.
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # No file has its buffers.
    return model


def test_a_pretrained_model_loads_under_fsdp_trains_and_is_exported(monkeypatch):
    def download():
        snapshot = huggingface_hub.snapshot_download(
            MODEL, allow_patterns=["config.json", "model.safetensors"]
        )
        opened(snapshot).save_pretrained("shards", max_shard_size="80MB")
        assert_same(optstate.read(snapshot), optstate.read("shards"))
        return logits(opened("shards", dtype=torch.float32))

    def train():
        model = sharded_on_meta("shards")
        optstate.Checkpoint(model=model).load("shards", allow_casts=True)
        before = logits(model)
        model.train()(TOKENS + dist.get_rank(), labels=TOKENS).loss.backward()
        torch.optim.SGD(model.parameters(), lr=1e-3).step()
        optstate.export("tuned", model, max_shard_size="200MB")
        optstate.export("halved", model, dtype=torch.bfloat16)
        return before, logits(model)

    def reopen():
        tuned, halved = opened("tuned"), opened("halved")
        assert halved.lm_head.weight is halved.model.embed_tokens.weight
        rounded = {name: t.bfloat16() for name, t in tuned.state_dict().items()}
        assert_same(dict(halved.state_dict()), rounded)
        return logits(tuned)

    with monkeypatch.context() as online:
        online.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        pretrained = alone(download)
    assert len(list(Path("shards").glob("*.safetensors"))) > 2
    before, after = on_ranks(2, train)[0]
    assert before == pretrained != after
    assert alone(reopen) == after
    index = json.loads(Path("tuned/model.safetensors.index.json").read_text())
    assert "lm_head.weight" not in index["weight_map"]


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_weights_that_the_config_does_not_tie_are_each_written(family):
    def export():
        config = getattr(transformers, f"{family}Config")(**SMALL, tie_word_embeddings=False)
        model = AutoModelForCausalLM.from_config(config)
        model.lm_head.weight = model.model.embed_tokens.weight
        optstate.export("folder", model, max_shard_size="10KB")
        return logits(model), logits(opened("folder"))

    exported, reopened = alone(export)
    assert reopened == exported


def test_an_export_over_a_saved_model_updates_its_config_and_keeps_its_generation_config():
    def export():
        old = AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SMALL)).bfloat16()
        old.generation_config.max_length = 77
        old.save_pretrained("folder")
        config = transformers.LlamaConfig(**SMALL | {"vocab_size": 130})
        model = AutoModelForCausalLM.from_config(config)
        optstate.export("folder", model, max_shard_size="10KB")
        reopened = opened("folder")
        assert (reopened.dtype, reopened.generation_config.max_length) == (torch.float32, 77)
        return logits(model), logits(reopened)

    exported, reopened = alone(export)
    assert reopened == exported
