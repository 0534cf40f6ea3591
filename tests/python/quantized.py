"""The quantized tensors of torchao and bitsandbytes. Run it with ./dev third-party."""

from pathlib import Path

import bitsandbytes as bnb
import optstate
import pytest
import torch
import torchao.optim
from common import assert_same
from conftest import torchrun
from torch import nn
from torchao import quantization
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

formats = pytest.mark.parametrize("format", ["optstate", "torch", "safetensors", "dcp"])


@pytest.fixture(autouse=True)
def without_a_compiler():
    with torch.compiler.set_stance("force_eager"):
        yield


def opened(value):
    if hasattr(value, "__tensor_flatten__"):
        parts = {name: opened(getattr(value, name)) for name in value.__tensor_flatten__()[0]}
        return type(value), value.shape, value.dtype, parts
    if isinstance(value, dict):
        return {key: opened(item) for key, item in value.items()}
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(128, 32), nn.Linear(32, 128)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Run:
    def __init__(self, model, optimizer=torch.optim.AdamW, trainable_only=False):
        self.model = model
        self.optimizer = optimizer([p for p in model.parameters() if p.requires_grad])
        self.checkpoint = optstate.Checkpoint().add("model", model, trainable_only=trainable_only)
        self.checkpoint.add("optimizer", self.optimizer, model.named_parameters())
        self.checkpoint.add("random", torch.default_generator)

    def train(self, steps=2):
        losses = []
        for _ in range(steps):
            self.optimizer.zero_grad()
            losses.append(self.model(torch.randn(4, 128)).square().mean())
            losses[-1].backward()
            self.optimizer.step()
        state = {"model": self.model.state_dict(), **self.optimizer.state_dict()["state"]}
        return opened(state), [loss.item() for loss in losses]


def assert_resumes(build, format):
    source = build()
    source.train()
    source.checkpoint.save("run", format=format)
    expected = source.train()
    for target in (build(), source):
        target.checkpoint.load("run")
        assert_same(target.train(), expected)


@formats
@pytest.mark.parametrize("name", ["Adam8bit", "AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_low_bit_optimizer_state_resumes(name, format):
    assert_resumes(lambda: Run(nn.Linear(128, 64), getattr(torchao.optim, name)), format)


def test_low_bit_state_crosses_to_and_from_torch():
    source, ours, theirs = (Run(nn.Linear(128, 64), torchao.optim.AdamW4bit) for _ in range(3))
    expected = source.train()[0][0]
    assert expected["exp_avg"][0].__name__ == "OptimState4bit"
    source.checkpoint.save("ours.pt")
    theirs.optimizer.load_state_dict(torch.load("ours.pt", weights_only=True)["optimizer"])
    torch.save(source.optimizer.state_dict(), "theirs.pt")
    optstate.load("theirs.pt", ours.optimizer, ours.model.named_parameters(), by_position=True)
    assert_same([ours.train(0)[0][0], theirs.train(0)[0][0]], [expected] * 2)


def test_low_bit_state_and_quantized_weights_resume_under_fsdp():
    torchrun(2, Path(__file__).with_name("parts_worker.py"), "torchao")


def quantized(config):
    layer = nn.Linear(128, 128)
    quantization.quantize_(layer, config)
    return layer


class Nf4Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(to_nf4(torch.randn(128, 128)), requires_grad=False)

    def forward(self, x):
        return linear_nf4(x, self.weight)


def four_bit(**options):
    return bnb.nn.Linear4bit(128, 128, **{"quant_type": "nf4", **options}).to("cpu")


BASES = {
    "int8": lambda: quantized(quantization.Int8WeightOnlyConfig()),
    "int8 activations": lambda: quantized(quantization.Int8DynamicActivationInt8WeightConfig()),
    "intx": lambda: quantized(quantization.IntxWeightOnlyConfig(torch.int4)),
    "float8": lambda: quantized(quantization.Float8WeightOnlyConfig()),
    "nf4": Nf4Linear,
    "bnb nf4": four_bit,
    "bnb fp4": lambda: four_bit(quant_type="fp4", compress_statistics=False),
    "bnb nf4 in floats": lambda: four_bit(quant_storage=torch.bfloat16),
    "bnb int8": lambda: bnb.nn.Linear8bitLt(128, 128, has_fp16_weights=False).to("cpu"),
}


@formats
@pytest.mark.parametrize("base", BASES)
def test_quantized_weights_resume_into_a_model_with_others(base, format):
    assert_resumes(lambda: Run(Lora(BASES[base]())), format)


@pytest.mark.parametrize("base", BASES)
def test_a_state_dict_from_torch_save_loads(base):
    source, target = Lora(BASES[base]()), Lora(BASES[base]())
    torch.save(source.state_dict(), "model.pt")
    optstate.Checkpoint().add("model", target).load("model.pt")
    assert_same(opened(target.state_dict()), opened(source.state_dict()))


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("optimizer", [torchao.optim.AdamW8bit, bnb.optim.AdamW8bit])
def test_an_adapter_over_a_quantized_base_resumes(base, optimizer):
    def build():
        torch.manual_seed(0)
        layer = BASES[base]()
        torch.seed()
        return Run(Lora(layer), optimizer, trainable_only=True)

    assert_resumes(build, "torch")
    assert not [name for name in torch.load("run")["model"] if name.startswith("base.")]


@pytest.mark.parametrize("base", BASES)
def test_a_whole_file_of_the_same_base_keeps_later_checkpoints_small(base):
    model = Lora(BASES[base]())
    optstate.Checkpoint().add("model", model).save("whole")
    checkpoint = optstate.Checkpoint().add("model", model, trainable_only=True)
    checkpoint.load("whole")
    checkpoint.save("small.pt")
    assert not [name for name in torch.load("small.pt")["model"] if name.startswith("base.")]


def test_weights_that_train_while_quantized_resume():
    def build():
        return Run(quantized(int8_weight_only_quantized_training()), torchao.optim.AdamW8bit)

    assert_resumes(build, "optstate")


def test_a_dense_file_is_quantized_by_a_class_that_can():
    dense, target = nn.Linear(128, 128, bias=False), Nf4Linear()
    optstate.Checkpoint().add("model", dense).save("run")
    report = optstate.Checkpoint().add("model", target).load("run")
    assert_same(opened(target.weight), opened(to_nf4(dense.weight.detach())))
    assert "converted to NF4Tensor" in str(report)


@pytest.mark.parametrize(
    ("build", "options", "problem"),
    [
        (lambda: four_bit(quant_type="fp4"), {}, "bitsandbytes__fp4: not in the file"),
        (
            lambda: four_bit(quant_type="fp4"),
            {"allow_missing": True, "allow_unexpected": True},
            "cannot load without",
        ),
        (lambda: bnb.nn.Linear4bit(128, 128, quant_type="nf4"), {}, "weight: has shape"),
        (
            lambda: bnb.nn.Linear4bit(256, 64, bias=False, quant_type="nf4").to("cpu"),
            {"allow_unexpected": True},
            r"was quantized with .*\[128, 128\]",
        ),
    ],
)
def test_a_four_bit_weight_of_another_make_is_refused(build, options, problem):
    optstate.Checkpoint().add("model", four_bit()).save("run")
    target = build()
    before = opened(target.state_dict())
    with pytest.raises(optstate.Error, match=problem):
        optstate.Checkpoint().add("model", target).load("run", **options)
    assert_same(opened(target.state_dict()), before)


def test_a_qlora_adapter_loads_over_a_dense_base_only_with_allow_casts():
    source, target = Lora(four_bit()), Lora(nn.Linear(128, 128))
    target.base.bias.copy_(source.base.bias)
    optstate.Checkpoint().add("model", source, trainable_only=True).save("run")
    checkpoint = optstate.Checkpoint().add("model", target, trainable_only=True)
    with pytest.raises(optstate.Error, match="base.weight: had dtype nf4"):
        checkpoint.load("run")
    checkpoint.load("run", allow_casts=True)
    assert_same(target.up.weight, source.up.weight)
