"""DCP's stateful objects and stock DCP's checkpoints, with and without shards."""

import functools

import optstate
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from common import assert_same
from processes import on_ranks
from sharding.meshes import Layers, mesh_of, on_another_mesh, refused, whole
from sharding.test_any_entry import FLAT, AppState, Container, ema_of
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import fully_shard

on_one_and_two = pytest.mark.parametrize("size", [1, 2])


def mesh():
    return mesh_of(dp=2) if dist.is_initialized() else None


def app_of(*numbers, seed=0, dtype=torch.float32, cls=AppState):
    model = Layers(*numbers, seed=seed).to(dtype)
    for layer in model.values() if dist.is_initialized() else ():
        fully_shard(layer, mesh=mesh())
    return cls(model)


def load(path, options=None, **entries):
    with on_another_mesh():  # DCP saves no generators.
        return optstate.Checkpoint(**entries).load(path, **(options or {}))


class Weights:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return dcp.get_model_state_dict(self.model)

    def load_state_dict(self, state):
        dcp.set_model_state_dict(self.model, state)


class FlatAppState(AppState):
    def state_dict(self):
        model, optimizer = dcp.get_state_dict(self.model, self.optimizer, options=FLAT)
        return {"model": model, "optim": optimizer}

    def load_state_dict(self, state):
        dcp.set_model_state_dict(self.model, state["model"])
        dcp.set_optimizer_state_dict(self.model, self.optimizer, state["optim"], options=FLAT)


class Holder:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


@on_one_and_two
def test_the_step_that_get_state_dict_takes_does_not_count(size):
    class Stubborn(Holder):
        def load_state_dict(self, state):
            if state["n"]:
                raise ValueError("no")

    def resume_nothing(app):
        ranks = optstate.Ranks() if size > 1 else None
        with optstate.CheckpointDirectory("empty", ranks=ranks) as directory:
            directory.resume(optstate.Checkpoint(app=app))

    def job():
        unbroken = app_of().step()
        expected = whole(unbroken.state_dict())
        optstate.Checkpoint(app=unbroken, last=Holder(n=1)).save("later")
        optstate.Checkpoint(app={"model": ema_of(app_of().model)}).save("halved")
        for action in (
            resume_nothing,
            lambda app: load("later", {"dry_run": True}, app=app, last=Holder(n=0)),
            lambda app: refused("last", load, "later", app=app),
            lambda app: refused("refused its state", load, "later", app=app, last=Stubborn(n=0)),
            lambda app: optstate.Checkpoint(app=app).save("start"),
            lambda app: load("start", app=app),
            lambda app: load("start", app=app.step()),
        ):
            action(app := app_of())
            assert not app.optimizer.state
            assert_same(whole(app.step().state_dict()), expected)

        load("halved", {"allow_missing": True}, app=(app := app_of()))
        assert not app.optimizer.state

        first, second = app_of(cls=Container), app_of(cls=Container)
        optstate.Checkpoint(model=first.model, optimizer=first).save("container")
        load("container", model=second.model, optimizer=second)
        assert not first.optimizers[0].state
        assert not second.optimizers[0].state

    on_ranks(size, job)


def test_dtensors_in_a_dict_keep_their_dtype():
    def job():
        saved = ema_of(app_of(dtype=torch.bfloat16).model)
        optstate.Checkpoint(ema=saved).save("own")
        stock.save({"ema": saved}, checkpoint_id="stock")
        for path in ("own", "stock"):
            ema = ema_of(app_of(seed=1).model)
            refused("has dtype bfloat16", load, path, ema=ema)
            report = load(path, {"allow_casts": True}, ema=ema)
            assert_same(whole(ema), {name: t.float() for name, t in whole(saved).items()})
            assert "is cast from" in report.notes[0]

    on_ranks(2, job)


@on_one_and_two
def test_an_app_state_is_cast_only_with_allow_casts(size):
    def job():
        saved = app_of().step()
        optstate.Checkpoint(app=saved).save("wide")
        narrow = app_of(seed=1, dtype=torch.bfloat16)
        refused("has dtype float32", load, "wide", app=narrow)
        load("wide", {"allow_casts": True}, app=narrow)
        for new, old in zip(narrow.model.parameters(), saved.model.parameters(), strict=True):
            assert_same(whole(new), whole(old).bfloat16())
            moment = whole(saved.optimizer.state[old]["exp_avg"])
            assert_same(whole(narrow.optimizer.state[new]["exp_avg"]), moment.bfloat16())

        optstate.Checkpoint(model=Weights(narrow.model)).save("narrow")
        refused("has dtype bfloat16", load, "narrow", model=app_of(cls=Weights))

    on_ranks(size, job)


@on_one_and_two
@pytest.mark.parametrize("cls", [AppState, FlatAppState])
def test_allow_unexpected_skips_layers_inside_an_app_state(size, cls):
    def job():
        saved = app_of(cls=cls).step()
        optstate.Checkpoint(app=saved).save("own")
        stock.save({"app": saved}, checkpoint_id="stock")
        expected = whole(app_of(range(3), cls=cls).step().step().state_dict())
        for path in ("own", "stock"):
            app = app_of(range(3), seed=1, cls=cls)
            refused("3.weight", load, path, app=app)
            report = load(path, {"allow_unexpected": True}, app=app)
            assert any("3.weight" in name for name in report.unexpected)
            assert_same(whole(app.step().state_dict()), expected)

    on_ranks(size, job)


def test_a_model_that_state_dict_only_names_counts_as_held():
    def job():
        app = app_of(range(3), seed=1)
        model, optimizer = app.model, app.optimizer

        class Closure:
            def state_dict(self):
                return dict(
                    zip(("model", "optim"), dcp.get_state_dict(model, optimizer), strict=True)
                )

            def load_state_dict(self, state):
                app.load_state_dict(state)

        stock.save({"app": (saved := app_of().step())}, checkpoint_id="stock")
        load("stock", {"allow_unexpected": True, "dry_run": True}, app=Closure())
        assert not optimizer.state
        load("stock", {"allow_unexpected": True}, app=Closure())
        assert_same(whole(model["0"].weight), whole(saved.model["0"].weight))

    on_ranks(2, job)


@on_one_and_two
def test_empty_dicts_that_dcp_drops_stay_as_they_are(size):
    def job():
        def state(n):
            app = app_of().step()
            rate = functools.partial(max, 1.0)
            scheduler = torch.optim.lr_scheduler.LambdaLR(app.optimizer, rate)
            scheduler.last_epoch = n
            lists = {"gaps": [{}, None, {"a": n}, {"b": {}}], "metrics": {}, "deep": {"a": {}}}
            return {"app": app, "scheduler": scheduler, "lists": lists, "scaler": Holder()}

        stock.save(saved := state(1), checkpoint_id="stock")
        load("stock", **(live := state(2)))
        assert live["lists"] == saved["lists"]
        assert live["scheduler"].last_epoch == 1
        live["lists"]["metrics"] = {"loss": 1.0}
        refused("metrics: not in the file", load, "stock", **live)
        refused("scaler: not in the file", load, "stock", **state(2) | {"scaler": Holder(n=1)})

    on_ranks(size, job)


def test_per_takes_each_rank_s_numbered_key_from_a_dcp_checkpoint():
    def job():
        def load_per(loader, name, per):
            checkpoint = optstate.Checkpoint().add(name, loader, per=per)
            checkpoint.load_entry("stock", name)
            return loader.state

        dp = mesh_of(dp=2, tp=2)["dp"]
        key, place = f"dp_rank_{dp.get_local_rank()}", 10 + dp.get_local_rank()
        alike = Holder(worker_0=place, worker_1=place)
        stock.save({"loader": Holder(**{key: place}), "alike": alike}, checkpoint_id="stock")
        assert load_per(Holder(**{key: 0}), "loader", dp) == {key: place}
        refused("DCP kept one value", load_per, alike, "alike", dp)
        wider = Holder(**{f"dp_rank_{dist.get_rank()}": 0})
        refused("on_other_ranks", load_per, wider, "loader", mesh_of(dp=4))

    on_ranks(4, job)


@on_one_and_two
def test_a_tied_weight_needs_one_name_also_through_a_wrapper(size):
    def tied(seed):
        model = torch.nn.Sequential(*Layers(range(2), seed=seed).values())
        model[1].weight = model[0].weight
        return model

    def job():
        model = fully_shard(tied(1), mesh=mesh()) if size > 1 else tied(1)
        optstate.Checkpoint().add("model", Weights(model), key="").load("folder")
        assert_same(whole(dict(model.state_dict())), dict(tied(0).state_dict()))
        untied = optstate.Checkpoint().add("model", app_of(range(2), cls=Weights), key="")
        refused("weight: not in the file", untied.load, "folder")

    optstate.export("folder", tied(0))
    on_ranks(size, job)


def test_a_wrapper_with_sharded_state_of_its_own_is_told_to_name_a_schema():
    class Slow(torch.optim.Optimizer):
        def __init__(self, model):
            self.inner = torch.optim.AdamW(model.parameters())
            super().__init__(model.parameters(), {})
            self.slow = [p.detach().clone() for p in model.parameters()]

        def state_dict(self):
            return {**self.inner.state_dict(), "slow": self.slow[:1]}

    def job():
        model = Layers(mesh=mesh())
        refused('kind="lookahead"', optstate.Checkpoint(model=model, slow=Slow(model)).save, "run")

    on_ranks(2, job)


def test_rehearse_does_not_blame_fsdp_s_bookkeeping():
    class Run:
        def __init__(self):
            self.model, self.progress = fully_shard(torch.nn.Linear(2, 2), mesh=mesh()), {"x": 0.0}
            self.checkpoint = optstate.Checkpoint(model=self.model, progress=self.progress)
            self.noise = torch.Generator().manual_seed(0)

        def step(self):
            self.progress["x"] += torch.rand(1, generator=self.noise).item()

    on_ranks(2, lambda: refused("cause is (?!.*model).*the run's noise", optstate.rehearse, Run, 2))
