"""Training on a device as people do it. The oracle is a run that was never broken."""

import time
from contextlib import contextmanager, nullcontext, suppress

import optstate
import pytest
import torch
import torch.distributed as dist
from accelerator import DEVICE, KIND, counted, keep_the_stream_busy, setting
from common import assert_same
from torch import nn, optim
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

on_a_gpu = pytest.mark.skipif(KIND != "cuda", reason="the simulation has no such thing")
# FSDP2 and Lightning cannot use the simulation.
REAL_DEVICE = DEVICE if KIND == "cuda" else torch.device("cpu")


def network(seed, device=DEVICE):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 512)).to(device)


def batch(step, device=DEVICE):
    return torch.randn(8, 64, generator=torch.Generator().manual_seed(step)).to(device)


def weights_of(model):
    local = (p.to_local() if isinstance(p, DTensor) else p for p in model.parameters())
    return [tensor.detach().cpu().clone() for tensor in local]


def assert_resumes_exactly(build, **options):
    """`build(seed)` gives a model, a checkpoint and what takes a numbered step."""
    model, checkpoint, step = build(0)
    for number in range(6):
        if number == 3:
            pending = checkpoint.save_async("run", **options)
        step(number)
    pending.wait()
    for steps_before in (0, 1):
        resumed, checkpoint, step = build(1)
        for number in range(steps_before):
            step(number)
        checkpoint.load("run")
        for number in range(3, 6):
            step(number)
        assert_same(weights_of(resumed), weights_of(model))


@pytest.fixture(scope="module")
def group():
    options = {"backend": "cpu:gloo,cuda:nccl"} if KIND == "cuda" else {"backend": "gloo"}
    with pytest.MonkeyPatch.context() as patch:
        for library in ("GLOO", "NCCL"):
            patch.setenv(f"{library}_SOCKET_IFNAME", "lo")
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1, **options)
        yield dist.group.WORLD
        dist.destroy_process_group()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_run_with_a_grad_scaler_resumes_exactly(fused, overlap):
    def build(seed):
        model = network(seed)
        optimizer = optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler(KIND, init_scale=2.0**8, growth_interval=2)

        def step(number):
            with torch.autocast("cuda") if KIND == "cuda" else nullcontext():
                loss = model(batch(number)).square().mean()
            scaler.scale(loss * (torch.inf if number in (1, 3) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.setdefault(number, set()).add(scaler.get_scale())

        return model, optstate.Checkpoint(model=model, optimizer=optimizer, scaler=scaler), step

    scales = {}
    assert_resumes_exactly(build, overlap=overlap)
    assert [scales[number] for number in range(3, 6)] == [{64}, {64}, {128}]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("offload", [False, pytest.param(True, marks=on_a_gpu)])
def test_a_run_under_fsdp2_resumes_exactly(group, offload, overlap):
    def build(seed):
        model = network(seed, REAL_DEVICE)
        options = {"offload_policy": CPUOffloadPolicy()} if offload else {}
        for part in (model[0], model):
            fully_shard(part, mesh=DeviceMesh.from_group(group, REAL_DEVICE.type), **options)
        optimizer = optim.AdamW(model.parameters())

        def step(number):
            model(batch(number, REAL_DEVICE)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return model, optstate.Checkpoint(model=model, optimizer=optimizer), step

    assert_resumes_exactly(build, overlap=overlap)


def graph_of(work):
    """A replay runs kernels, and none of PyTorch's operators or hooks."""
    if KIND == "cuda":
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            work()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            work()
        return graph.replay

    def replay():
        torch.autograd._enable_record_function(False)
        try:
            work()
        finally:
            torch.autograd._enable_record_function(True)

    work()
    return replay


def test_a_captured_step_goes_on_exactly_after_a_load_in_place():
    def build(seed):
        model, inputs = network(seed), batch(0)
        optimizer = optim.AdamW(model.parameters(), capturable=True)

        def step():
            optimizer.zero_grad(set_to_none=False)
            model(inputs).square().mean().backward()
            optimizer.step()

        return model, optstate.Checkpoint(model=model, optimizer=optimizer), graph_of(step)

    model, checkpoint, replay = build(0)
    replay()
    checkpoint.save("run")
    resumed, checkpoint, resumed_replay = build(1)
    checkpoint.load("run", mode="in_place")
    for _ in range(3):
        replay()
        resumed_replay()
    assert_same(weights_of(resumed), weights_of(model))


@contextmanager
def slow_copy(milliseconds):
    """Holds up an overlapped copy that starts in here."""
    keep_the_stream_busy()
    with setting("pause", milliseconds) if KIND == "sim" else nullcontext():
        yield


@counted
def test_forward_and_backward_passes_do_not_wait_for_an_overlapped_copy():
    model = nn.ModuleList([network(0, "cpu"), network(0)])
    checkpoint = optstate.Checkpoint(model=model, optimizer=optim.SGD(model.parameters()))
    with slow_copy(30_000):
        pending = checkpoint.save_async("run", overlap=True)
        start = time.monotonic()
        for part, device in zip(model, ("cpu", DEVICE), strict=True):
            part(batch(0, device)).sum().backward()
        assert time.monotonic() - start < 20
    pending.wait()


RAW_WRITES = {
    "one element": lambda weight: weight[-1, -1].add_(1),
    "all doubled": lambda weight: weight.mul_(2),
    "all negated": lambda weight: weight.neg_(),
    "rows exchanged": lambda weight: weight.copy_(weight.roll(1, 0)),
}


@pytest.mark.parametrize("write", RAW_WRITES)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1025, 1024), torch.float64), ((3, 5), torch.bfloat16)]
)
def test_a_replayed_graph_cannot_put_a_mixture_into_an_overlapped_save(write, shape, dtype):
    model = nn.ParameterList(torch.rand(shape).to(DEVICE, dtype) for _ in range(2))
    checkpoint = optstate.Checkpoint(model=model, optimizer=optim.SGD(model.parameters()))
    replay = graph_of(lambda: RAW_WRITES[write](model[1].data))
    checkpoint.save("run")
    before = weights_of(model)
    with slow_copy(60_000):
        pending = checkpoint.save_async("run", overlap=True)
        replay()
        model[1][0, 0].item()  # The simulation runs only what somebody waits for.
    fails = pytest.raises(optstate.Error, match="model: 1: was changed while it was being copied")
    with fails if KIND == "sim" else suppress(optstate.Error):  # On a GPU, the copy may come first.
        pending.wait()
    assert_same(list(optstate.read("run")["model"].values()), before)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_write_through_data_or_to_a_dtensor_waits_for_an_overlapped_copy(group, sharded):
    weight = torch.ones(512, 512).to(DEVICE)
    if sharded:
        weight = DTensor.from_local(weight, DeviceMesh.from_group(group, KIND), [Shard(0)])
    model = nn.ParameterList([weight])
    checkpoint = optstate.Checkpoint(model=model, optimizer=optim.SGD(model.parameters()))
    with slow_copy(500):
        pending = checkpoint.save_async("run", overlap=True)
        (model[0].detach() if sharded else model[0].data).neg_()
    pending.wait()
    assert weights_of(model)[0].eq(-1).all()
    assert optstate.read("run")["model"]["0"].eq(1).all()


@on_a_gpu
def test_a_save_leaves_the_dropout_of_an_rnn_as_it_was():
    def outputs(saves):
        torch.manual_seed(0)
        model = nn.LSTM(64, 64, num_layers=2, dropout=0.5).to(DEVICE)
        model(batch(0))
        if saves:
            optstate.Checkpoint(model=model, extra={"step": 1}).save("run")
        return model(batch(1))[0]

    assert outputs(saves=True).equal(outputs(saves=False))


def test_lightning_resumes_exactly_with_attach_and_keeps_its_device():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(network(0, "cpu"), nn.Dropout())

        def training_step(self, inputs):
            return self.layers(inputs).square().mean()

        def configure_optimizers(self):
            return optim.AdamW(self.parameters())

    def fit(epochs, path=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator=REAL_DEVICE.type,
            devices=1,
            max_epochs=epochs,
            enable_checkpointing=False,
            **quiet,
        )
        optstate.attach(trainer)
        saver = lightning.pytorch.callbacks.LambdaCallback(
            on_train_epoch_end=lambda *_: trainer.save_checkpoint(f"{trainer.current_epoch}.ckpt")
        )
        trainer.callbacks.append(saver)
        module = Module()
        trainer.fit(module, torch.utils.data.DataLoader(batch(0, "cpu"), 4), ckpt_path=path)
        return weights_of(module)

    assert_same(fit(3), fit(3, "0.ckpt"))
    assert Module.load_from_checkpoint("2.ckpt").device.type == REAL_DEVICE.type
