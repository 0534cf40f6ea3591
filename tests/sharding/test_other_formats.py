"""Hugging Face's folders and DCP's directories, written and read by real Gloo ranks."""

import copy
import re
import warnings
from pathlib import Path

import optstate
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import assert_same
from conftest import optstate as command
from formats.weights import Tiny, read_folder, untied, write_folder
from processes import on_ranks
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def line():
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


def gathered(value):
    if isinstance(value, dict):
        return {key: gathered(item) for key, item in value.items()}
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def test_each_rank_reads_only_its_own_slices_of_a_folder():
    def layers(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(*(torch.nn.Linear(400, 300) for _ in range(4)))

    def load():
        checkpoint = optstate.Checkpoint(model=(model := fully_shard(layers(1), mesh=line())))
        checkpoint.load("folder", dry_run=True)
        before = bytes_read()
        checkpoint.load("folder")
        return bytes_read() - before, gathered(model.state_dict())

    weights = dict(layers(0).state_dict())
    write_folder("folder", weights, count=3)
    for count, state in on_ranks(3, load):
        assert_same(state, weights)
        assert 1 <= count / (sum(t.nbytes for t in weights.values()) / 3) < 1.05


def test_ranks_export_every_layout_into_any_number_of_files():
    torch.manual_seed(0)
    layouts = {
        "grid": (torch.randn(1001, 703), [Shard(0), Shard(1)]),
        "rows": (torch.randn(1001, 703), [Shard(0), Shard(0)]),
        "columns": (torch.randn(5, 3, 7), [Replicate(), Shard(2)]),
        "some_empty": (torch.randn(1, 3), [Shard(0), Replicate()]),
        "integers": (torch.arange(9), [Shard(0), Shard(0)]),
        "scalar": (torch.tensor(0.3), [Replicate(), Replicate()]),
    }
    whole = {name: t for name, (t, _) in layouts.items()} | {"plain": torch.randn(4)}
    cases = {"one": (None, "5GB"), "few": (torch.bfloat16, "1MB"), "many": (torch.float64, 1)}

    def export():
        mesh = dist.init_device_mesh("cpu", (2, 2))
        own = whole | {k: distribute_tensor(t, mesh, how) for k, (t, how) in layouts.items()}
        if dist.get_rank() == 3:
            own["last_stage"] = torch.ones(2, dtype=torch.bool)
        for folder, (dtype, size) in list(cases.items()) * 2:
            optstate.export(folder, own, dtype=dtype, max_shard_size=size)

    on_ranks(4, export)
    for folder, (dtype, _) in cases.items():
        expected = {k: t.to(dtype) if t.is_floating_point() else t for k, t in whole.items()}
        assert_same(read_folder(folder), expected | {"last_stage": torch.tensor([True, True])})
        assert "all checksums match" in command("verify", folder)


def test_ranks_export_a_tied_model_or_all_fail_and_leave_the_old_weights():
    def export():
        rank, model = dist.get_rank(), fully_shard(Tiny(), mesh=line())
        model.counts += rank
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optstate.export("folder", model, max_shard_size=100)
        assert ["first rank's copy of counts" in str(w.message) for w in caught] == [True][rank:]
        ranks = optstate.Ranks()
        with pytest.raises(optstate.Error, match="embed.weight: differs between ranks 0 and 1"):
            optstate.export("folder", Tiny(seed=rank), ranks=ranks)
        with pytest.raises(optstate.Error, match=r"\[11, 6\] on rank 0, but .* on rank 1"):
            optstate.export("folder", Tiny(width=6 + rank), ranks=ranks)
        with pytest.raises(optstate.Error, match="rank 0 exports to 'folder', but rank 1"):
            optstate.export("folder" + "x" * rank, Tiny(), ranks=ranks)
        with pytest.raises(optstate.Error, match="cancelled"):
            stop = (lambda done, total: done < total) if rank == 1 else None
            optstate.export("folder", Tiny(seed=5), ranks=ranks, max_shard_size=100, progress=stop)

    on_ranks(2, export)
    assert_same(read_folder("folder"), untied(Tiny()))


class Run:
    def __init__(self, seed):
        self.model = fully_shard(Tiny(seed), mesh=line())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1 / seed)
        self.loader = {"at": seed * 10 + dist.get_rank()}
        self.checkpoint = optstate.Checkpoint(model=self.model, optimizer=self.optimizer)
        torch.manual_seed(seed * 10 + dist.get_rank())

    def train(self, steps):
        for _ in range(steps):
            self.model(torch.randint(11, (4,))).square().sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def whole(self):
        state = {name: self.optimizer.state[p] for name, p in self.model.named_parameters()}
        lr = self.optimizer.param_groups[0]["lr"]
        return gathered({"model": self.model.state_dict(), "state": state, "lr": lr})

    def load_with_dcp(self, path):
        weights, state = get_state_dict(self.model, self.optimizer)
        saved = {"model": weights, "optimizer": state, "loader": self.loader}
        dcp.load(saved, checkpoint_id=path)
        set_state_dict(self.model, self.optimizer, model_state_dict=weights, optim_state_dict=state)
        return self


def test_ranks_write_what_stock_dcp_loads_on_any_number_and_resume_from_it_exactly():
    def save():
        run = Run(1)
        run.checkpoint.add("loader", run.loader).save("dcp", format="dcp")
        saved = copy.deepcopy(run.train(2).whole())
        saving = run.checkpoint.save_async("dcp", format="dcp")
        run.train(2)
        saving.wait()
        again = Run(2)
        again.checkpoint.add("loader", again.loader).load("dcp")
        assert_same((again.train(2).whole(), again.loader), (run.whole(), run.loader))
        assert_same(Run(2).load_with_dcp("dcp").whole(), saved)
        return saved

    def load():
        stock, ours = Run(2).load_with_dcp("dcp"), Run(3)
        with pytest.warns(UserWarning, match="generators"):
            ours.checkpoint.load("dcp", skip=["loader"])
        return stock.whole(), ours.whole(), stock.loader

    saved = on_ranks(2, save)[0]
    assert len(list(Path("dcp").glob("*.distcp"))) == 3
    assert "all checksums match" in command("verify", "dcp")
    for found in on_ranks(3, load):
        assert_same(found, (saved, saved, {"at": 10}))

    own = next(Path("dcp").glob("rank-1.*"))
    own.write_bytes(own.read_bytes()[:-1])
    assert own.name in command("verify", "dcp", status=1)

    # Stock code leaves our other files behind, and they must not count.
    dcp.save({"model": Tiny(7).state_dict()}, checkpoint_id="dcp")
    optstate.Checkpoint(model=(model := Tiny())).load("dcp")
    assert_same(model.state_dict(), Tiny(7).state_dict())


def test_torchtitan_s_layout_goes_both_ways():
    def keyed(run):
        checkpoint = optstate.Checkpoint().add("model", run.model, key="")
        checkpoint.global_generators = False
        return checkpoint.add("optimizer", run.optimizer).add("loader", run.loader, key="data")

    def save():
        run, flat = Run(1).train(2), StateDictOptions(flatten_optimizer_state_dict=True)
        weights, state = get_state_dict(run.model, run.optimizer, options=flat)
        dcp.save({**weights, "optimizer": state, "data": {"at": 4}}, checkpoint_id="theirs")
        run.loader = {f"dp_rank_{dist.get_rank()}": b"position"}
        keyed(run).save("ours", format="dcp")
        return run.whole()

    def load():
        ours, stock = Run(2), Run(3)
        keyed(ours).load("theirs")
        state = {**stock.model.state_dict(), "data": {"dp_rank_0": b"", "dp_rank_1": b""}}
        dcp.load(state, checkpoint_id="ours")
        return ours.whole(), ours.loader, gathered(stock.model.state_dict()), state["data"]

    saved = on_ranks(2, save)[0]
    positions = {"dp_rank_0": b"position", "dp_rank_1": b"position"}
    for found in on_ranks(3, load):
        assert_same(found, (saved, {"at": 4}, saved["model"], positions))


class AppState:
    """As in DCP's tutorial, with torchtitan's flat keys."""

    def __init__(self, seed):
        self.model = fully_shard(Tiny(seed), mesh=line())
        named = list(self.model.named_parameters())
        self.optimizers = [
            torch.optim.SGD([p for _, p in named if p.ndim == 1], lr=0.1 / seed, momentum=0.5),
            torch.optim.AdamW([p for _, p in named if p.ndim == 2], lr=0.2 / seed),
        ]
        self.flat = StateDictOptions(flatten_optimizer_state_dict=True)
        self.model(torch.arange(4)).square().sum().backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def state_dict(self):
        model, optim = get_state_dict(self.model, self.optimizers, options=self.flat)
        return {"model": model, "optim": optim}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizers, **parts, options=self.flat)

    def as_lists(self):
        checkpoint = optstate.Checkpoint().add("model", [self.model], key="")
        checkpoint.global_generators = False
        return checkpoint.add("optimizers", self.optimizers, key="optim")


def test_stateful_objects_and_lists_of_optimizers_cross_in_both_directions():
    def save():
        app = AppState(1)
        state = app.state_dict()
        own = {"rank": dist.get_rank()}
        ema = {name: tensor.clone() for name, tensor in state["model"].items()}
        optstate.Checkpoint(app=app, ema=ema, own=own).save("ours", format="dcp")
        dcp.save({**state["model"], "optim": state["optim"]}, checkpoint_id="titan")
        app.as_lists().save("lists", format="dcp")

        again, own = AppState(2), {"rank": None}
        checkpoint = optstate.Checkpoint(app=again, own=own)
        checkpoint.global_generators = False
        checkpoint.load("ours", skip=["ema"])
        assert_same(gathered(again.state_dict()), gathered(state))
        assert own == {"rank": dist.get_rank()}
        return gathered(state)

    def load():
        stock, ours, back, model = AppState(2), AppState(3), AppState(4), Tiny(5)
        dcp.load({"app": stock}, checkpoint_id="ours")
        ours.as_lists().load("titan")
        back.as_lists().load("lists")
        with pytest.warns(UserWarning, match="own differed between the ranks"):
            optstate.Checkpoint(ema=model).load_entry("ours", "ema")
        assert_same(dict(model.state_dict()), gathered(stock.state_dict()["model"]))
        return [gathered(app.state_dict()) for app in (stock, ours, back)]

    saved = on_ranks(2, save)[0]
    for found in on_ranks(3, load):
        assert_same(found, [saved] * 3)


def test_a_pipeline_s_stages_load_a_folder_and_export_one():
    def stages(seed):
        torch.manual_seed(seed)
        layers = {f"layer_{i}": torch.nn.Linear(3, 5) for i in range(4)}
        return [torch.nn.ModuleDict([layer]) for layer in layers.items()]

    def there_and_back():
        own = stages(1)[dist.get_rank() :: 2]
        optstate.Checkpoint(model=own).load("folder", ranks=(ranks := optstate.Ranks()))
        optstate.export("back", own, ranks=ranks, max_shard_size=160)

    weights = {name: t for stage in stages(0) for name, t in stage.state_dict().items()}
    write_folder("folder", weights)
    on_ranks(2, there_and_back)
    assert_same(read_folder("back"), weights)


def test_a_dcp_directory_is_not_written_where_a_sharded_checkpoint_would_hide_it():
    def save():
        Run(1).checkpoint.save("run")
        with pytest.raises(optstate.Error, match="holds a sharded checkpoint"):
            Run(2).checkpoint.save("run", format="dcp")

    on_ranks(2, save)
    with pytest.raises(optstate.Error, match="holds a sharded checkpoint"):
        optstate.Checkpoint(model=Tiny()).save("run", format="dcp")
    assert "ok" in command("verify", "run")


def test_a_directory_never_gives_the_stale_one_of_a_sharded_and_a_dcp_checkpoint():
    def cross():
        def state(number):
            return {"e": {"w": distribute_tensor(torch.full((4,), number), line(), [Shard(0)])}}

        dcp.save(state(1.0), checkpoint_id="theirs")
        with pytest.raises(optstate.Error, match="holds a DCP checkpoint"):
            optstate.Checkpoint(**state(2.0)).save("theirs")
        optstate.Checkpoint(**state(1.0)).save("both")
        dcp.save(state(2.0), checkpoint_id="both")
        with pytest.raises(optstate.Error, match="holds both .* move away manifest.optstate"):
            optstate.Checkpoint(**state(0.0)).load("both")

    on_ranks(2, cross)
    assert optstate.read("theirs")["e"]["w"].tolist() == [1.0] * 4
    assert "holds both" in command("verify", "both", status=1)
    Path("both/manifest.optstate").unlink()
    assert optstate.read("both")["e"]["w"].tolist() == [2.0] * 4


def test_stages_without_ranks_may_not_write_one_path_but_one_rank_may_export():
    def write():
        stages = [torch.nn.ModuleDict({f"layer_{dist.get_rank()}": torch.nn.Linear(2, 2)})]
        refusals = []
        for call in (optstate.export, lambda path, m: optstate.Checkpoint(model=m).save(path)):
            try:
                call(f"stages-{call.__name__ == 'export'}", stages)
            except optstate.Error as error:
                refusals.append((call.__name__, "several ranks save to this path" in str(error)))
        if dist.get_rank() == 0:
            optstate.export("whole", Tiny())
            optstate.export("whole", Tiny(3))
        return refusals

    assert set().union(*on_ranks(2, write)) == {("export", True), ("<lambda>", True)}
    assert_same(read_folder("whole"), untied(Tiny(3)))


def test_entries_that_ranks_saved_at_keys_are_found_there():
    class App:
        def __init__(self, run):
            self.parts = run.model, run.optimizer

        def state_dict(self):
            return dict(zip(("model", "optim"), get_state_dict(*self.parts), strict=True))

        def load_state_dict(self, s):
            set_state_dict(*self.parts, model_state_dict=s["model"], optim_state_dict=s["optim"])

    def keyed(run):
        checkpoint = optstate.Checkpoint().add("model", run.model, key="app.model")
        return checkpoint.add("optimizer", run.optimizer, key="app.optim")

    def there_and_back():
        saved, ours, stock, same, state = Run(1).train(2), Run(2), Run(3), Run(4), {"step": 0}
        keyed(saved).add("progress", {"step": 7}, key="train_state").save("dcp", format="dcp")
        checkpoint = optstate.Checkpoint(app=App(ours), train_state=state)
        checkpoint.global_generators = False
        checkpoint.load("dcp")
        dcp.load({"app": App(stock)}, checkpoint_id="dcp")
        keyed(same).load("dcp", skip=["progress"])
        assert_same([run.whole() for run in (ours, stock, same)], [saved.whole()] * 3)
        assert state == {"step": 7}

    on_ranks(2, there_and_back)
