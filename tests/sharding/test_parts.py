"""A list of modules, of optimizers or of schedulers is one entry."""

import optstate
import pytest
import torch
import torch.distributed as dist
from common import assert_same
from processes import on_ranks
from sharding.meshes import (
    Layers,
    mesh_of,
    of_all_ranks,
    on_another_mesh,
    optimizer_state,
    refused,
    whole,
)
from torch import nn, optim


def adamw(stage):
    return [optim.AdamW(stage.parameters(), lr=0.1)]


def muon_for_even_layers(stage):
    matrices = [layer.weight for name, layer in stage.items() if int(name) % 2 == 0]
    others = [p for p in stage.parameters() if not any(p is each for each in matrices)]
    return [optim.AdamW(others)] + ([optim.Muon(matrices)] if matrices else [])


class Run:
    def __init__(self, stages, seed=0, optimizers_for=adamw, mesh=None):
        self.stages = [Layers(numbers, mesh, seed) for numbers in stages]
        self.optimizers = [each for stage in self.stages for each in optimizers_for(stage)]
        self.schedulers = [optim.lr_scheduler.ExponentialLR(x, 0.5) for x in self.optimizers]
        self.checkpoint = optstate.Checkpoint(
            model=self.stages, optimizer=self.optimizers, scheduler=self.schedulers
        )

    def step(self):
        for stage in self.stages:
            stage.backward()
        for each in self.optimizers + self.schedulers:
            each.step()
        for each in self.optimizers:
            each.zero_grad()
        return self

    def state(self, gather=whole):
        weights = {name: p for stage in self.stages for name, p in stage.named_parameters()}
        return gather(weights), gather(optimizer_state(self.stages, self.optimizers))


@pytest.mark.parametrize("path", ["run.optstate", "run.pt"])
@pytest.mark.parametrize("optimizers_for", [adamw, muon_for_even_layers])
def test_parts_load_on_any_other_division(path, optimizers_for):
    first = Run([[0, 1], [2, 3]], 0, optimizers_for).step()
    first.stages[1].backward()  # An unfinished accumulation.
    first.checkpoint.save(path)
    expected = first.step().step().state()
    for stages in ([[0, 1], [2, 3]], [[3], [0], [2, 1]], [[0, 1, 2, 3]]):
        run = Run(stages, 1, optimizers_for)
        for _ in ("fresh", "over live state"):
            run.checkpoint.load(path)
            assert_same(run.step().step().state(), expected)
    names = {name for name in optstate.read(path) if name.startswith("optimizer")}
    assert names == (
        {"optimizer"} if optimizers_for is adamw else {"optimizer.adamw", "optimizer.muon"}
    )


def test_a_list_and_the_whole_model_load_each_other():
    first = Run([[0, 1], [2, 3]]).step()
    first.checkpoint.save("parts.optstate")
    model = Layers(seed=1)
    one = optstate.Checkpoint(model=model, optimizer=(optimizer := adamw(model)[0]))
    one.load("parts.optstate", skip=["scheduler"])
    assert_same(whole(optimizer_state([model], [optimizer])), first.state()[1])
    one.save("one.optstate")
    run = Run([[0], [1, 2, 3]], 2)
    run.checkpoint.load("one.optstate", skip=["scheduler"])
    assert_same(run.state(), first.state())


def test_names_that_no_part_has_are_refused_or_renamed():
    first = Run([[0], [1]]).step()
    first.checkpoint.save("run.optstate")
    run = Run([[0], [2]], 1)
    before = run.state()
    refused(r"(?s)2.weight: not in the file.*1.weight", run.checkpoint.load, "run.optstate")
    assert_same(run.state(), before)
    run.checkpoint.load("run.optstate", renames=[optstate.Rename.prefix("1.", "2.")])
    assert_same([each["2.bias"] for each in run.state()], [x["1.bias"] for x in first.state()])


def test_a_name_in_two_parts_must_have_one_value():
    def stages(value):
        made = [Layers([0]), Layers([1])]
        for stage in made:
            stage.register_buffer("table", torch.full((2,), value))
        made[1]["1"].weight = made[0]["0"].weight
        return made

    optstate.Checkpoint(model=stages(1.0)).save("run.safetensors")
    optstate.Checkpoint(model=(loaded := stages(0.0))).load("run.safetensors")
    assert [stage.table.tolist() for stage in loaded] == [[1.0, 1.0]] * 2
    numbered = [nn.Sequential(nn.Linear(2, 2)) for _ in range(2)]
    refused("0.weight: is in two of its parts", optstate.Checkpoint(model=numbered).save, "x")
    twice = [optim.SGD(each.named_parameters()) for each in numbered]
    refused("0.weight: is in two of its parts", optstate.Checkpoint(optimizer=twice).save, "x")
    with pytest.raises(TypeError, match="a list of modules"):
        optstate.Checkpoint(both=[numbered[0], twice[0]])


class Counting(optim.SGD):
    count = 0

    def step(self):
        self.count += len(self.param_groups[0]["params"])
        super().step()


def test_state_that_each_part_has_for_itself_returns_to_the_same_parts_only():
    def build(stages):
        return Run(stages, optimizers_for=lambda stage: [Counting(stage.parameters())])

    build([[0], [1, 2]]).step().checkpoint.save("run.optstate")
    run = build([[0], [1, 2]])
    run.checkpoint.load("run.optstate")
    assert [each.count for each in run.optimizers] == [2, 4]
    for stages in ([[0, 1, 2]], [[0, 1], [2]]):
        refused("only into the same parts", build(stages).checkpoint.load, "run.optstate")


def test_ranks_change_their_schedule_though_one_lacks_a_class_of_optimizer():
    def job():
        rank = dist.get_rank()
        first = Run([[rank], [rank + 2]], 0, muon_for_even_layers).step()
        first.checkpoint.save_async("run", ranks=(ranks := optstate.Ranks()), overlap=True).wait()
        expected = first.step().state(of_all_ranks)
        run = Run([[rank], [3 - rank]], 1, muon_for_even_layers)
        run.checkpoint.load("run", ranks=ranks)
        assert_same(run.step().state(of_all_ranks), expected)
        run = Run([[0, 1], [2, 3]], 1, muon_for_even_layers, mesh_of(dp=2))
        with on_another_mesh():
            run.checkpoint.load("run")
        assert_same(run.step().state()[0]["1.bias"], expected[0]["1.bias"])

    on_ranks(2, job)
