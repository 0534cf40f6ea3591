"""Fine-tunes a pretrained model, which it downloads, on FSDP2. ./dev frameworks runs it."""

import hashlib
import itertools

import huggingface_hub
import optstate
import pytest
import torch
import torch.distributed as dist
from common import bits_of
from processes import Killed, alone, die, on_ranks
from torch.distributed.fsdp import fully_shard
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
RANKS, EPOCHS, STEPS_PER_EPOCH, LENGTH = 2, 3, 2, 16
SAVED_STEP, LAST_STEP_BEFORE_KILL = 3, 4
TEXT = """
The keeper of the lock gates wrote the height of the water in a green book every hour. When a storm
took the roof off his hut, the book was all that he carried to the village. His niece came to take
over the next spring. She opened the book at the last dry page, read the last line twice, and walked
down to the gates with a pencil. The barges that waited there never knew that the keeper had
changed, since the water rose and fell just as it always had. In the autumn she bought a second
book, and kept it in a tin box at the baker's house.
"""


def pretrained():
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_kernels=False)
    return model, AutoTokenizer.from_pretrained(MODEL)


def digest(tensor):
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return hashlib.sha256(bits_of(local).numpy()).hexdigest()


def fine_tune(folder, saves_at=None, dies_at=None):
    """Returns this rank's loss at each step that it took, and a digest of its final state."""
    model, tokenizer = pretrained()
    model.train()  # Dropout is on.
    torch.manual_seed(dist.get_rank())
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, EPOCHS * STEPS_PER_EPOCH)

    tokens = tokenizer(" ".join(TEXT.split()), return_tensors="pt").input_ids[0]
    rows = tokens[: RANKS * STEPS_PER_EPOCH * LENGTH].view(RANKS * STEPS_PER_EPOCH, LENGTH)
    sampler = StatefulDistributedSampler(rows)
    loader = StatefulDataLoader(rows, sampler=sampler, generator=torch.Generator())
    progress = {"epoch": 0, "step": 0}

    checkpoint = optstate.Checkpoint().add("model", model).add("optimizer", optimizer)
    checkpoint.add("scheduler", scheduler).add("loader", loader).add("progress", progress)
    checkpoint.add("random", torch.default_generator)

    losses = {}
    with optstate.CheckpointDirectory(folder, ranks=optstate.Ranks()) as directory:
        directory.resume(checkpoint)
        for epoch in range(progress["epoch"], EPOCHS):
            sampler.set_epoch(epoch)
            for batch in loader:
                loss = model(batch, labels=batch).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                step = progress["step"] + 1
                progress.update(epoch=epoch, step=step)
                losses[step] = loss.item()
                if step == saves_at:
                    directory.save(step, checkpoint)
                if step == dies_at:
                    die()

    state = {
        name: [digest(tensor) for tensor in (param.detach(), *moments(optimizer.state[param]))]
        for name, param in model.named_parameters()
    }
    return losses, state | {"random": digest(torch.get_rng_state())}


def moments(state):
    return state["step"], state["exp_avg"], state["exp_avg_sq"]


def test_a_run_that_is_killed_in_its_second_epoch_ends_as_an_unbroken_one(monkeypatch):
    with monkeypatch.context() as online:  # Every other test here runs offline.
        online.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        assert alone(lambda: pretrained()[0].config.resid_pdrop) > 0

    unbroken = on_ranks(RANKS, lambda: fine_tune("unbroken"))
    with pytest.raises(Killed, match="SIGKILL"):
        on_ranks(RANKS, lambda: fine_tune("run", SAVED_STEP, LAST_STEP_BEFORE_KILL))
    resumed = on_ranks(RANKS, lambda: fine_tune("run"))

    for (losses, state), (all_losses, expected) in zip(resumed, unbroken, strict=True):
        assert losses == dict(itertools.islice(all_losses.items(), SAVED_STEP, None))
        assert state == expected

    def epoch_loss(epoch):
        steps = range(epoch * STEPS_PER_EPOCH + 1, (epoch + 1) * STEPS_PER_EPOCH + 1)
        return sum(losses[step] for losses, _ in unbroken for step in steps)

    assert epoch_loss(EPOCHS - 1) < epoch_loss(0)
