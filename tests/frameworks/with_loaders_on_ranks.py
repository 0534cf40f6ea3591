"""torchdata's loader as an entry that belongs to a rank of a mesh. ./dev frameworks runs it."""

import optstate
import torch.distributed as dist
from processes import on_ranks
from sharding.meshes import refused
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader


def loader_for(mesh_size, **options):
    """Neighbouring ranks read the same rows, as those of a tensor-parallel group do."""
    rank, rows = dist.get_rank() * mesh_size // dist.get_world_size(), list(range(48))
    loader = StatefulDataLoader(rows, 2, sampler=DistributedSampler(rows, mesh_size, rank))
    return loader, optstate.Checkpoint().add("loader", loader, per=(rank, mesh_size), **options)


def test_a_loader_keeps_its_place_with_more_processes_and_is_refused_with_more_readers():
    def save():
        loader, checkpoint = loader_for(2)
        batches = iter(loader)
        next(batches)
        checkpoint.save("run")
        return [batch.tolist() for batch in batches]

    def load():
        # Every rank's loader has taken one batch, and that means something else with four.
        refused("saved for 2 ranks of a mesh", loader_for(4)[1].load, "run")
        loader, checkpoint = loader_for(4, on_other_ranks=lambda all_saved: all_saved[0])
        checkpoint.load("run")
        assert len(list(loader)) == len(loader) - 1
        loader, checkpoint = loader_for(2)
        checkpoint.load("run")
        return [batch.tolist() for batch in loader]

    first, second = on_ranks(2, save)
    assert on_ranks(4, load) == [first, first, second, second]
