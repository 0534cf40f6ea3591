import copy
import types

import optstate
import pytest
import torch
from accelerator import DEVICE, KIND, count, counted, extra_memory, reset
from common import assert_same, label
from torch import optim


class OwnAdamW(optim.AdamW):
    """It has no schema."""


class OwnNAdam(optim.NAdam):
    pass


def build(cls, options, shapes=((700, 500), (7,), (3, 4))):
    torch.manual_seed(0)
    params = {str(i): torch.randn(s).to(DEVICE).requires_grad_() for i, s in enumerate(shapes)}
    return params, cls(params.items(), **options)


def train(optimizer, params, steps):
    for _ in range(steps):
        for p in params.values():
            p.grad = p.detach().sin()
        optimizer.step()


def devices_in(optimizer):
    states = optimizer.state_dict()["state"]
    return {(i, key): t.device for i, state in states.items() for key, t in state.items()}


KERNELS = [
    (optim.AdamW, {}),
    (optim.AdamW, {"fused": True}),
    (optim.NAdam, {}),
    (optim.NAdam, {"capturable": True}),
    (optim.ASGD, {}),
    (OwnAdamW, {}),
    (OwnAdamW, {"fused": True}),
    (OwnNAdam, {"capturable": True}),
]


@pytest.mark.parametrize("path", ["run.optstate", "run.pt", "run.safetensors"])
@pytest.mark.parametrize(("cls", "options"), KERNELS, ids=label)
def test_state_lands_where_a_step_puts_it_and_resumes_exactly(cls, options, path):
    params, optimizer = build(cls, options)
    train(optimizer, params, 2)
    optstate.save(path, optimizer)
    weights = copy.deepcopy({name: p.detach().cpu() for name, p in params.items()})
    train(optimizer, params, 2)
    for mode, steps in [("automatic", 0), ("map", 0), ("direct", 1), ("in_place", 1)]:
        resumed_params, resumed = build(cls, options)
        train(resumed, resumed_params, steps)
        for name, p in resumed_params.items():
            p.detach().copy_(weights[name])
        optstate.load(path, resumed, mode=mode)
        assert devices_in(resumed) == devices_in(optimizer)
        train(resumed, resumed_params, 2)
        for name, p in params.items():
            assert torch.equal(p, resumed_params[name])


@counted
@pytest.mark.parametrize("cls", [optim.AdamW, OwnAdamW], ids=label)
def test_steps_on_the_device_cost_no_sync_or_transfer_each(cls):
    params, optimizer = build(cls, {"fused": True}, [(256,)] * 1000)
    train(optimizer, params, 1)
    _, fresh = build(cls, {"fused": True}, [(256,)] * 1000)
    for call in [
        lambda: optstate.save("run", optimizer),
        lambda: optstate.save_async("run", optimizer, overlap=True).wait(),
        lambda: optstate.load("run", fresh),
        lambda: optstate.load("run", fresh),
    ]:
        reset()
        call()
        assert 0 < count("syncs") <= 6
        assert count("transfers") <= 7
        assert count("unpinned") == 0
        assert count("calls", 0) == 0
    assert_same(fresh.state_dict()["state"][999], optimizer.state_dict()["state"][999])


def test_a_dicts_tensors_keep_their_device_unless_the_run_has_moved():
    def load(extra, device=None):
        checkpoint = optstate.Checkpoint().add("extra", extra)
        if device is not None:
            checkpoint.add("model", torch.nn.Linear(2, 2).to(device))
        checkpoint.load("run", allow_unexpected=True)
        assert extra.keys() == {"mean", "best", "seed"}
        assert extra["mean"].cpu().tolist() == [1, 1, 1]
        return [extra["mean"].device, extra["best"][0].device, extra["seed"].device]

    cpu = torch.device("cpu")
    first = torch.device(KIND, 0)
    saved = {"mean": torch.ones(3).to(DEVICE), "best": [torch.ones(()).to(DEVICE)]}
    checkpoint = optstate.Checkpoint().add("extra", saved | {"seed": torch.ones(2)})
    checkpoint.add("model", torch.nn.Linear(2, 2).to(DEVICE)).save("run")
    assert load({}) == [DEVICE, DEVICE, cpu]
    assert load({"mean": torch.zeros(3)}, DEVICE) == [cpu, DEVICE, cpu]
    assert load({}, first) == [first, first, cpu]
    assert load({}, cpu) == [cpu, cpu, cpu]


def test_a_rehearsal_misses_a_device_generator_until_it_is_added():
    generator = getattr(torch, KIND).default_generators[DEVICE.index]

    def build_run(adds_generator):
        totals = {"sum": torch.zeros(3).to(DEVICE)}
        checkpoint = optstate.Checkpoint().add("totals", totals)
        if adds_generator:
            checkpoint.add("device generator", generator)

        def step():
            totals["sum"] += torch.rand(3, generator=generator, device=generator.device).to(DEVICE)

        return types.SimpleNamespace(checkpoint=checkpoint, step=step)

    with pytest.raises(optstate.Error, match=rf"torch.{KIND}.default_generators\[\d\]"):
        optstate.rehearse(lambda: build_run(False))
    optstate.rehearse(lambda: build_run(True))


def test_state_of_an_offloaded_dtensor_stays_beside_its_parameter():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    def build_offloaded():
        param = DTensor.from_local(torch.ones(4, 3), mesh, [Shard(0)], run_check=False)
        param._local_tensor = torch.ones(4, 3)  # As FSDP2's CPUOffloadPolicy leaves it.
        return param.requires_grad_(), optim.AdamW([("w", param)])

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, KIND)
        plain = {"w": torch.ones(4, 3, requires_grad=True)}
        source = optim.AdamW(plain.items())
        train(source, plain, 1)
        optstate.save("run", source)
        param, optimizer = build_offloaded()
        optstate.load("run", optimizer)
        moment = optimizer.state[param]["exp_avg"]
        assert moment.placements == param.placements
        assert moment.to_local().device.type == "cpu"
        assert torch.equal(moment.to_local(), source.state[plain["w"]]["exp_avg"])
    finally:
        torch.distributed.destroy_process_group()


def test_the_device_refuses_mixed_operands_and_allocates_for_a_cast_or_strided_transfer():
    there, here = torch.ones(512, 512).to(DEVICE), torch.ones(512, 512).pin_memory()
    for operator in (torch.add, torch.equal, torch.mm, torch.masked_select):
        with pytest.raises(RuntimeError, match="device"):
            operator(there, here.bool() if operator is torch.masked_select else here)
    assert (there * torch.tensor(2.0)).sum().item() == 2 * 512 * 512
    assert copy.deepcopy(there).equal(there)
    wide = here.double().pin_memory()
    assert extra_memory(lambda: there.copy_(here, non_blocking=True)) == 0
    assert extra_memory(lambda: there.copy_(wide)) == 0
    assert extra_memory(lambda: there.copy_(wide, non_blocking=True)) == wide.nbytes
    assert extra_memory(lambda: here[:, :256].copy_(there[:, :256])) == here.nbytes // 2


def test_only_a_lightning_checkpoint_names_its_tensors_devices():
    """Its load_from_checkpoint() puts the model there."""
    weights = {"state_dict": {"weight": torch.ones(4).to(DEVICE)}}
    optstate.write("plain.ckpt", weights)
    optstate.write("lightning.ckpt", weights | {"pytorch-lightning_version": "2.6.0"})
    places = []
    for name in ("plain.ckpt", "lightning.ckpt"):
        torch.load(name, map_location=lambda storage, place: places.append(place) or storage)
    assert places == ["cpu", str(DEVICE)]
    assert optstate.read("lightning.ckpt")["state_dict"]["weight"].is_cpu
