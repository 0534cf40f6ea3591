"""attach() with FSDP2 and tensor parallelism, in each framework's own layout."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import accelerate
import lightning
import optstate
import pytest
import torch
import transformers
from common import assert_same
from conftest import optstate as command
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from processes import on_ranks, with_warnings
from runs import skip_with_oldest
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader


class Net(torch.nn.Module):
    def __init__(self, first="up"):
        super().__init__()
        torch.manual_seed(0)
        self.first = first
        self.add_module(first, torch.nn.Linear(5, 8))
        self.down = torch.nn.Linear(8, 5)

    def forward(self, x):
        hidden = getattr(self, self.first)(torch.nn.functional.dropout(x, 0.2)).tanh()
        return {"loss": (self.down(hidden) - 1).square().mean()}


ROWS = [{"x": x} for x in torch.randn(24, 5, generator=torch.Generator().manual_seed(0))]


def whole(model, optimizer):
    def joined(tensor):
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()

    assert any(isinstance(param, DTensor) for param in model.parameters())
    return [
        [joined(param), {key: joined(item) for key, item in optimizer.state[param].items()}]
        for param in model.parameters()
    ]


def turn_on_fsdp(accelerator, is_whole):
    """Accelerate does so only for an accelerator, although its code works on a CPU."""
    kind = "FULL_STATE_DICT" if is_whole else "SHARDED_STATE_DICT"
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
    for state in (accelerate.PartialState(), accelerator.state):
        state.distributed_type = accelerate.DistributedType.FSDP
    accelerator.state.fsdp_plugin = plugin


@dataclass
class Sharded:
    """It returns the whole state after each step that it takes, and first after a load."""

    folder: str = "run"
    resume: str | None = None
    is_whole: bool = False
    attach: bool = True
    first: str = "up"
    tensor_parallel: int = 1
    accumulation: int = 1

    def attached(self, trainer):
        renames = [optstate.Rename.pattern("**.up", f"**.{self.first}")]
        options = {"renames": renames} if self.first != "up" else {}
        return optstate.attach(trainer, **options) if self.attach else trainer


class InLightning(Sharded):
    saved = "run/step=2.ckpt"

    def __call__(self):
        states, options = [], self

        class Module(lightning.LightningModule):
            def configure_model(self):
                self.net, mesh = Net(options.first), self.device_mesh
                if options.tensor_parallel > 1:
                    plan = {options.first: ColwiseParallel(), "down": RowwiseParallel()}
                    parallelize_module(self.net, mesh["tensor_parallel"], plan)
                if mesh["data_parallel"].size() > 1:
                    fully_shard(self.net, mesh=mesh["data_parallel"])

            def training_step(self, batch):
                return self.net(**batch)["loss"]

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters(), 0.05)

            def on_train_start(self):
                states.append(whole(self, self.trainer.optimizers[0]))

            on_train_end = on_train_start

        size = int(os.environ["WORLD_SIZE"])
        sizes = size // self.tensor_parallel, self.tensor_parallel
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=size,
            strategy=ModelParallelStrategy(*sizes, save_distributed_checkpoint=not self.is_whole),
            max_steps=5,
            callbacks=[
                ModelCheckpoint(self.folder, "{step}", save_top_k=-1, every_n_train_steps=2)
            ],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loader = DataLoader(ROWS, 2, shuffle=True)
        self.attached(trainer).fit(Module(), loader, ckpt_path=self.resume)
        return states


class InTrainer(Sharded):
    saved = "run/checkpoint-2"

    def __call__(self):
        states, options = [], self

        class OnCpu(transformers.Trainer):
            def create_accelerator_and_postprocess(self):
                super().create_accelerator_and_postprocess()
                turn_on_fsdp(self.accelerator, options.is_whole)
                self.is_fsdp_enabled = True

        class Noting(transformers.TrainerCallback):
            def on_train_begin(self, *_, model, optimizer, **__):
                states.append(whole(model, optimizer))

            on_train_end = on_train_begin

        args = transformers.TrainingArguments(
            self.folder,
            max_steps=5,
            save_steps=2,
            per_device_train_batch_size=2,
            learning_rate=0.05,
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        trainer = OnCpu(Net(self.first), args, train_dataset=ROWS, callbacks=[Noting()])
        self.attached(trainer).train(resume_from_checkpoint=self.resume)
        return states


class InAccelerate(Sharded):
    saved = "run/2"

    def __call__(self):
        plugin = accelerate.utils.GradientAccumulationPlugin(
            self.accumulation, sync_each_batch=True
        )
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_plugin=plugin)
        turn_on_fsdp(accelerator, self.is_whole)
        model = Net(self.first)
        parts = (
            model,
            torch.optim.AdamW(model.parameters(), 0.05),
            DataLoader(ROWS, 2, shuffle=True),
        )
        model, optimizer, loader = self.attached(accelerator).prepare(*parts)
        done = 2 if self.resume else 0
        if self.resume:
            accelerator.load_state(self.resume)
        states = [whole(model, optimizer)]
        for step, batch in enumerate(accelerator.skip_first_batches(loader, done), done + 1):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if step == 2:
                accelerator.save_state(f"{self.folder}/2")
        return [*states, whole(model, optimizer)]


@pytest.fixture(params=[InLightning, InTrainer, InAccelerate])
def cls(request):
    if request.param is not InLightning:
        skip_with_oldest("FSDP cannot be set up on a CPU")
    return request.param


@pytest.mark.parametrize("is_whole", [False, True], ids=["shards", "whole"])
def test_a_sharded_run_resumes_exactly_also_in_stock_code_and_on_other_ranks(cls, is_whole):
    first = cls(is_whole=is_whole)
    _, expected = on_ranks(2, replace(first, folder="stock", attach=False))[0]
    assert_same(on_ranks(2, first)[0][1], expected)
    resumed = replace(first, folder="resumed", resume=cls.saved)
    loaded, end = on_ranks(2, resumed)[0]
    assert_same(end, expected)
    assert_same(on_ranks(2, replace(resumed, attach=False))[0][0], loaded)
    (found, _), warnings = on_ranks(3, with_warnings(replace(resumed, folder="on-3")))[0]
    assert_same(found, loaded)
    assert "the number of processes was 2 and is now 3" in warnings[0]
    assert_same(on_ranks(2, replace(resumed, first="wide", folder="renamed"))[0][1], expected)
    from_stock = replace(resumed, resume=cls.saved.replace("run", "stock"))
    assert_same(on_ranks(2, with_warnings(from_stock))[0][0][0], loaded)


def test_tensor_parallelism_resumes_exactly_and_as_fsdp2():
    first = InLightning(tensor_parallel=2)
    _, expected = on_ranks(4, first)[0]
    resumed = replace(first, folder="resumed", resume=first.saved)
    loaded, end = on_ranks(4, resumed)[0]
    assert_same(end, expected)
    (found, _), _ = on_ranks(2, with_warnings(replace(resumed, tensor_parallel=1)))[0]
    assert_same(found, loaded)


def test_sharded_gradients_of_an_unfinished_accumulation_resume():
    skip_with_oldest("FSDP cannot be set up on a CPU")
    first = InAccelerate(accumulation=3)
    _, expected = on_ranks(2, first)[0]
    assert_same(on_ranks(2, replace(first, resume=first.saved))[0][1], expected)


def test_a_damaged_shard_is_refused_and_the_command_finds_it(cls):
    on_ranks(2, cls())
    assert "ok" in command("verify", cls.saved)
    path = max(Path(cls.saved).rglob("__1_0.distcp"), key=lambda each: each.stat().st_size)
    data = bytearray(path.read_bytes())
    part = optstate.read(path.parent)
    leaves = [each for each in torch.utils._pytree.tree_leaves(part) if torch.is_tensor(each)]
    data[data.index(max(leaves, key=torch.numel)[-1].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(optstate.Error, match="damaged"):
        on_ranks(2, cls(resume=cls.saved))
    assert "damaged" in command("verify", cls.saved, status=1)
