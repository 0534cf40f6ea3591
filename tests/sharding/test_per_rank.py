"""State that belongs to a rank of a mesh, and rehearsals with ranks."""

import os

import optstate
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from processes import on_ranks
from sharding.meshes import Layers, mesh_of, refused

torch.optim.SGD([torch.zeros(1)])  # It imports the compiler, once for all ranks.


def checkpoint_on(mesh, loader, **options):
    return optstate.Checkpoint(model=Layers([0], mesh)).add("loader", loader, **options)


def test_a_loader_is_refused_on_another_mesh_unless_its_entry_says_what_to_do():
    def job():
        rank, flat, grid = dist.get_rank(), mesh_of(dp=4), mesh_of(dp=2, tp=2)
        checkpoint_on(flat, {"at": 10 + rank}).save("run")
        checkpoint_on(flat, loader := {"at": 0}).load("run")
        assert loader == {"at": 10 + rank}
        why = r"loader: at: differs.*saved on 4 ranks \(dp=4\).*4 ranks \(dp=2 x tp=2\)"
        refused(why, checkpoint_on(grid, {"at": 0}).load, "run")
        explicit = checkpoint_on(grid, {"at": 0}, on_other_ranks="refuse")
        refused("differs between", explicit.load, "run", allow_first_rank_values=True)

        def loaded(load_options=None, **options):
            checkpoint = checkpoint_on(grid, loader := {"at": 0}, **options)
            notes = checkpoint.load("run", **(load_options or {})).notes
            assert any(note.startswith("loader") for note in notes)
            return loader["at"]

        assert loaded({"allow_first_rank_values": True}) == 10
        assert loaded(on_other_ranks="first") == 10
        assert loaded(on_other_ranks="keep_live") == 0
        assert loaded(on_other_ranks=lambda saved: {"at": saved}) == [
            {"at": 10 + i} for i in range(4)
        ]
        failing = checkpoint_on(grid, {"at": 0}, on_other_ranks=lambda saved: saved[2 * rank])
        refused("on_other_ranks raised IndexError", failing.load, "run")

        checkpoint_on(flat, {"rows": torch.zeros(1 + rank)}).save("rows")
        uneven = checkpoint_on(grid, {"rows": torch.zeros(1 + rank)})
        refused(r"rows: had on the first", uneven.load, "rows", allow_first_rank_values=True)

        def with_statistics(mesh, value, **options):
            model = Layers([0], mesh)
            model.register_buffer("mean", torch.tensor([value]))
            return model, optstate.Checkpoint().add("model", model, **options)

        with_statistics(flat, rank + 1.0)[1].save("buffers")
        for policy, expected in [("first", 1.0), ("keep_live", 9.0)]:
            model, checkpoint = with_statistics(grid, 9.0, on_other_ranks=policy)
            assert "mean differed" in checkpoint.load("buffers").notes[0]
            assert model.mean.item() == expected
        refused("takes neither per", with_statistics(flat, 0.0, per=flat)[1].save, "x")
        refused("give them to add", checkpoint.load, "buffers", on_other_ranks="first")

    on_ranks(4, job)


def test_a_loader_keeps_its_place_while_its_mesh_keeps_its_size():
    def save():
        mesh = mesh_of(dp=2, tp=2)
        place = mesh["dp"].get_local_rank()
        checkpoint_on(mesh, {"at": torch.tensor([10 + place])}, per=mesh["dp"]).save("run")
        checkpoint_on(mesh, {"at": 5}, per=mesh["dp"].get_group()).save("equal")
        checkpoint_on(mesh, {"at": dist.get_rank()}, per=mesh["dp"]).save("apart")
        checkpoint_on(mesh, {f"rank {place}": place, "epoch": 3}).save("by key")
        dcp.save({"loader": {f"rank {place}": place}}, checkpoint_id="dcp")
        optstate.Checkpoint(loader=(own := {f"rank {place}": None})).load(
            "dcp", ranks=optstate.Ranks()
        )
        assert own == {f"rank {place}": place}

        checkpoint_on(mesh, loader := {}, per=mesh["dp"]).load("apart")
        assert loader == {"at": dist.get_rank()}
        swapped = mesh_of(pp=2, dp=2)
        checkpoint_on(swapped, loader, per=swapped["dp"]).load("run")
        assert loader["at"].item() == 10 + dist.get_rank() % 2
        flat = mesh_of(dp=4)
        for path in ("run", "equal"):
            refused("for 2 ranks of a mesh", checkpoint_on(flat, {}, per=flat).load, path)

        def deal(saved):
            return {"at": torch.cat([each["at"] for each in saved]).tolist()}

        checkpoint_on(flat, loader, per=flat, on_other_ranks=deal).load("run")
        assert loader == {"at": [10, 11]}

    def load():
        mesh, rank = mesh_of(dp=2), dist.get_rank()
        checkpoint_on(mesh, loader := {}, per=mesh, on_other_ranks="keep_live").load("run")
        assert loader["at"].item() == 10 + rank
        with pytest.warns(match="differed between the ranks that were rank"):
            checkpoint_on(mesh, loader, per=mesh).load("apart")
        assert loader == {"at": 2 * rank}
        checkpoint_on(mesh, loader := {f"rank {rank}": None, "epoch": 0}).load("by key")
        assert loader == {f"rank {rank}": rank, "epoch": 3}
        refused("differs between", checkpoint_on(mesh, {"epoch": 0}).load, "by key")

    on_ranks(4, save)
    assert {name for name in optstate.read("run") if "loader" in name} == {"loader@0", "loader@2"}
    on_ranks(2, load)


class Trainer:
    def __init__(self, mesh, is_complete):
        self.model = Layers([0], mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.checkpoint = optstate.Checkpoint(model=self.model, optimizer=self.optimizer)
        self.counts = {"steps": 0}
        if is_complete:
            self.checkpoint.add("counts", self.counts)

    def step(self):
        self.optimizer.zero_grad()
        self.model.backward()
        self.counts["steps"] += 1
        # Only the last rank depends on the count.
        self.optimizer.param_groups[0]["eps"] = 1 + self.counts["steps"] * dist.get_rank()
        self.optimizer.step()
        self.optimizer.param_groups[0]["eps"] = 1.0


def test_a_rehearsal_is_collective(tmp_path, monkeypatch):
    def job():
        mesh = mesh_of(dp=2)
        optstate.rehearse(lambda: Trainer(mesh, True), 2)
        refused("the run's counts", optstate.rehearse, lambda: Trainer(mesh, False), 2)

        def stage():
            trainer = Trainer(None, True)
            trainer.model = Layers([dist.get_rank()])
            trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())
            entries = {"model": [trainer.model], "optimizer": [trainer.optimizer]}
            trainer.checkpoint = optstate.Checkpoint(**entries, counts=trainer.counts)
            return trainer

        optstate.rehearse(stage, 2, ranks=optstate.Ranks())

    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    on_ranks(2, job)
    assert not [name for name in os.listdir("scratch") if name.startswith("rehearsal")]
