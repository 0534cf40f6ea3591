"""DTensors in any entry, on forked ranks."""

import dataclasses

import optstate
import pytest
import torch
import torch.distributed as dist
from common import assert_same
from processes import on_ranks
from sharding.meshes import Layers, mesh_of, of_all_ranks, on_another_mesh, refused, whole
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.tensor import DeviceMesh, DTensor, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

FLAT = dcp.StateDictOptions(flatten_optimizer_state_dict=True)
torch.optim.SGD([torch.zeros(1)])  # It imports the compiler, once for all ranks.


class AppState:
    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters())

    def state_dict(self):
        model, optimizer = dcp.get_state_dict(self.model, self.optimizer)
        return {"model": model, "optim": optimizer}

    def load_state_dict(self, state):
        dcp.set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )

    def step(self):
        self.model.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self


class Container(torch.optim.Optimizer):
    def __init__(self, model):
        self.model, self.optimizers = model, [torch.optim.AdamW(model.parameters())]
        super().__init__(model.parameters(), {})

    def state_dict(self):
        return dcp.get_optimizer_state_dict(self.model, self.optimizers[0], options=FLAT)

    def load_state_dict(self, state):
        dcp.set_optimizer_state_dict(self.model, self.optimizers[0], state, options=FLAT)

    def step(self):
        self.model.backward()
        self.optimizers[0].step()
        self.zero_grad()


@dataclasses.dataclass
class Average:
    weights: list
    count: int = 0


def ema_of(model):
    return {name: p.detach() * 0.5 for name, p in model.named_parameters()}


def test_an_app_state_resumes_in_place_and_reshards():
    def job():
        def fresh(mesh):
            app = AppState(Layers(mesh=mesh, seed=1))
            return app, optstate.Checkpoint(app=app)

        first = AppState(Layers(mesh=mesh_of(dp=4))).step()
        first.model.backward()  # An unfinished accumulation.
        optstate.Checkpoint(app=first).save("run")
        saved = whole(first.state_dict())
        expected = whole(first.step().state_dict())

        app, checkpoint = fresh(mesh_of(dp=4))
        moment = app.state_dict()["optim"]["state"]["0.weight"]["exp_avg"].to_local()
        checkpoint.load("run")
        loaded = app.optimizer.state[app.model["0"].weight]["exp_avg"].to_local()
        assert loaded.data_ptr() == moment.data_ptr()
        assert_same(whole(app.step().state_dict()), expected)
        checkpoint.load("run", mode="direct")
        assert_same(whole(app.step().state_dict()), expected)

        app, checkpoint = fresh(mesh_of(dp=2, tp=2))
        checkpoint.load("run")
        assert_same(whole(app.state_dict()), saved)
        app.step()

        app = AppState(Layers(range(3), mesh_of(dp=4), seed=1))
        before = whole(app.state_dict())
        refused("3.weight", optstate.Checkpoint(app=app).load, "run")
        assert_same(whole(app.state_dict()), before)
        return saved

    saved = on_ranks(4, job)[0]
    assert_same(dict(optstate.read("run")["app"]["model"]), saved["model"])
    alone = AppState(Layers(seed=1))
    optstate.Checkpoint(app=alone).load("run")
    assert_same(whole(alone.state_dict()), saved)

    def from_one_file():
        app = AppState(Layers(mesh=mesh_of(dp=2), seed=2))
        with on_another_mesh():
            optstate.Checkpoint(app=app).load("alone.pt")
        assert_same(whole(app.state_dict()), saved)

    optstate.Checkpoint(app=alone).save("alone.pt")
    on_ranks(2, from_one_file)


def test_dicts_dataclasses_and_containers_get_dtensors_back():
    def job():
        def build(mesh, seed, numbers=range(4)):
            model = Layers(numbers, mesh, seed)
            entries = {"model": model, "optimizer": Container(model), "ema": ema_of(model)}
            return entries, optstate.Checkpoint(**entries)

        def state_of(entries):
            return [of_all_ranks(x) for x in (entries["optimizer"].state_dict(), entries["ema"])]

        first, checkpoint = build(mesh_of(dp=4), 0)
        first["optimizer"].step()
        checkpoint.save_async("run").wait()
        saved = state_of(first)
        pipeline = mesh_of(pp=2, dp=2)
        own = range(pipeline["pp"].get_local_rank(), 4, 2)
        for source, mesh, numbers in [
            ("run", mesh_of(dp=2, tp=2), range(4)),
            ("run", pipeline, own),
            ("again", pipeline, [3 - i for i in own]),  # Only the schedule changes.
            ("again", mesh_of(dp=4), range(4)),
        ]:
            entries, checkpoint = build(mesh, 1, numbers)
            with on_another_mesh():
                checkpoint.load(source)
            assert list(entries["ema"]) == list(dict(entries["model"].named_parameters()))
            assert all(isinstance(each, DTensor) for each in entries["ema"].values())
            assert_same(state_of(entries), saved)
            checkpoint.save("again")
            entries["optimizer"].step()

        # An average that the run makes only later follows the parameters of its names.
        entries, checkpoint = build(mesh_of(dp=2, tp=2), 1)
        entries["ema"].clear()
        with on_another_mesh():
            checkpoint.load("run")
        assert entries["ema"]["0.weight"].placements == entries["model"]["0"].weight.placements
        assert_same(state_of(entries), saved)
        empty = optstate.Checkpoint(ema={})
        refused("create it before", empty.load_entry, "run", "ema", ranks=optstate.Ranks())

        def nested(model):
            average = Average([{"first": model["0"].weight.detach() + 1}])
            return average, optstate.Checkpoint(average=average, inside={"it": average})

        average, checkpoint = nested(first["model"])
        average.count = 7
        checkpoint.save("nested")
        loaded, checkpoint = nested(Layers(mesh=mesh_of(dp=2, tp=2), seed=3))
        checkpoint.load("nested")
        assert loaded.count == 7
        assert_same(whole(loaded.weights[0]), whole(average.weights[0]))

    on_ranks(4, job)


def test_an_average_that_starts_as_a_view_of_the_weights_is_not_filled_through_them():
    class Holder:
        def __init__(self, tensors):
            self.tensors = tensors

        def state_dict(self):
            return self.tensors

        def load_state_dict(self, state):
            self.tensors = state

    def job():
        model = Layers(mesh=mesh_of(dp=2))
        optstate.Checkpoint(ema=Holder(ema_of(model)), model=model).save("run")
        other = Layers(mesh=mesh_of(dp=2), seed=1)
        ema = Holder({name: p.detach() for name, p in other.named_parameters()})
        optstate.Checkpoint(ema=ema, model=other).load("run")
        assert_same(whole(ema.tensors), whole(ema_of(model)))
        assert_same(whole(other.state_dict()), whole(model.state_dict()))

        with optstate.CheckpointDirectory("runs", ranks=optstate.Ranks()) as directory:
            directory.save(1, optstate.Checkpoint(ema=ema))
            ema.tensors["0.weight"].fill_(torch.nan)
            directory.save(2, optstate.Checkpoint(ema=ema))
        directory = optstate.CheckpointDirectory("runs", ranks=optstate.Ranks())
        with directory, pytest.warns(match="passed over step 2"):
            assert directory.resume(optstate.Checkpoint(ema=ema)).step == 1

    on_ranks(2, job)


def test_a_rank_outside_a_mesh_holds_nothing_and_interleaved_shards_are_named():
    def job():
        def build(ranks, values, placement=None):
            mesh = DeviceMesh("cpu", ranks)
            weight = distribute_tensor(values, mesh, [placement or Shard(0)], src_data_rank=None)
            model = torch.nn.ParameterDict({"weight": torch.nn.Parameter(weight)})
            entries = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
            extra = {"copy": weight.detach().clone()}
            return model.weight, extra, optstate.Checkpoint(**entries, extra=extra)

        values = torch.arange(24.0).view(8, 3)
        build([0], values)[2].save("run")
        for ranks in ([0], [1], [0, 1]):
            weight, extra, checkpoint = build(ranks, torch.zeros(8, 3))
            checkpoint.load("run")
            assert isinstance(extra["copy"], DTensor)
            if dist.get_rank() in ranks:
                assert_same(whole({"a": weight, "b": extra["copy"]}), {"a": values, "b": values})
        weight = distribute_tensor(
            values, mesh_of(dp=2), [_StridedShard(0, split_factor=2)], src_data_rank=None
        )
        model = torch.nn.ParameterDict({"weight": torch.nn.Parameter(weight)})
        refused("weight: .* are interleaved", optstate.Checkpoint(model=model).save, "other")

    on_ranks(2, job)


def test_an_optimizer_s_own_state_dict_arrives_before_its_first_step():
    class Wrapper:
        def __init__(self, model):
            self.inner = torch.optim.AdamW(model.parameters())
            self.state_dict = self.inner.state_dict
            self.load_state_dict = self.inner.load_state_dict

    def job():
        model = Layers(mesh=mesh_of(dp=2))
        first = Wrapper(model)
        model.backward()
        first.inner.step()
        optstate.Checkpoint(wrapper=first).save("run")
        fresh = Wrapper(Layers(mesh=mesh_of(dp=2)))
        optstate.Checkpoint(wrapper=fresh).load("run")
        assert isinstance(fresh.state_dict()["state"][0]["exp_avg"], DTensor)
        assert_same(whole(fresh.state_dict()), whole(first.state_dict()))

        # Beside another module, a wrapped model's weights are still saved once.
        optstate.Checkpoint(app=AppState(model), teacher=Layers()).save("both")
        lone = Container(Layers(mesh=mesh_of(dp=2)))
        refused("no one parameter's", optstate.save, "x", lone, lone.model.named_parameters())

    on_ranks(2, job)
    assert set(optstate.read("both")) == {"app", "teacher", "optstate_random"}


def test_a_container_loads_what_was_saved_of_it_as_an_optimizer():
    first = Container(Layers())
    first.step()
    optstate.save("old.optstate", first, first.model.named_parameters())  # As 0.2.0 saved it.
    fresh = Container(Layers())
    optstate.Checkpoint(optimizer=fresh).load_entry("old.optstate", "optimizer")
    assert_same(fresh.state_dict(), first.state_dict())
