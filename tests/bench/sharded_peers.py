"""How each library saves, loads and exports DTensors. sharded.py times these on each rank."""

from pathlib import Path

import optstate
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch_checkpointing
from torch.distributed.checkpoint._consolidate_hf_safetensors import (
    consolidate_safetensors_files_on_every_rank,
)
from torch_checkpointing.checkpoint_layout import LayoutInfo, SafetensorsSerialization
from torch_checkpointing.default_resharder import DefaultResharder
from torch_checkpointing.hf.consolidation import consolidate_hf_safetensors_checkpoint
from torch_checkpointing.hf.metadata import HuggingFaceSafetensorsDistributedMetadataFormat
from torch_checkpointing.metadata_manager import DefaultMetadataManager
from torch_checkpointing.schema import ItemSpec
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig


def shard_size(model):
    return sum(p.nbytes for p in model.parameters()) * 27 // 100


def file_numbers(model):
    """As max_shard_size cuts the model."""
    numbers, number, used = {}, 1, 0
    for name, param in model.named_parameters():
        if used + param.nbytes > shard_size(model):
            number, used = number + 1, 0
        numbers[name], used = number, used + param.nbytes
    return numbers


class Optstate:
    syncs = True

    def __init__(self, **save_options):
        self.ranks, self.save_options = optstate.Ranks(), save_options

    def save(self, path, optimizer):
        checkpoint = optstate.Checkpoint(optimizer=optimizer)
        checkpoint.save(path, ranks=self.ranks, **self.save_options)

    def load(self, path, optimizer):
        optstate.Checkpoint(optimizer=optimizer).load(path, ranks=self.ranks)

    def export(self, path, model):
        optstate.export(path, model, ranks=self.ranks, max_shard_size=shard_size(model))

    def load_folder(self, path, model):
        optstate.Checkpoint(model=model).load(path, ranks=self.ranks)


class Dcp:
    syncs = False

    def save(self, path, optimizer):
        dcp.save(optimizer.state_dict(), checkpoint_id=path)

    def load(self, path, optimizer):
        dcp.load(optimizer.state_dict(), checkpoint_id=path)

    def export(self, path, model):
        """As torchtitan does it."""
        numbers, parts = file_numbers(model), str(Path(path, "sharded"))
        writer = dcp.HuggingFaceStorageWriter(parts, numbers, save_distributed=True)
        dcp.save(model.state_dict(), storage_writer=writer)
        consolidate_safetensors_files_on_every_rank(parts, path, numbers)

    def load_folder(self, path, model):
        dcp.load(model.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(path))


def gather_on_cpu(_, data, group=None):
    """torch_checkpointing sends its metadata through a CUDA tensor, whatever the mesh."""
    gathered = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, data, group)
    return dict(enumerate(gathered))


class TorchCheckpointing:
    syncs = False

    def __init__(self):
        DefaultMetadataManager._all_gather_pickled_data = gather_on_cpu
        self.storage = LocalFileSystemStorageConfig(use_direct_io=False)
        layout = LayoutInfo("model_{rank}.safetensors", SafetensorsSerialization())
        self.manager = self.manager_for(state=ItemSpec(resharder=DefaultResharder()))
        self.of_model = self.manager_for(
            model=ItemSpec(layout=layout, resharder=DefaultResharder())
        )

    def manager_for(self, **items):
        config = torch_checkpointing.CheckpointManager.Config.with_sync_save()
        config.storage_config, config.items = self.storage, items
        return config.build()

    def save(self, path, optimizer):
        self.manager.save(path, {"state": optimizer.state_dict()["state"]})

    def load(self, path, optimizer):
        self.manager.load(path, into={"state": optimizer.state_dict()["state"]})

    def export(self, path, model):
        parts = str(Path(path, "sharded"))
        self.of_model.save(parts, {"model": dict(model.state_dict())})
        dist.barrier()
        consolidate_hf_safetensors_checkpoint(
            parts,
            output_dir=path,
            fqn_to_index_mapping=file_numbers(model),
            storage_config=self.storage,
        )

    def load_folder(self, path, model):
        form = HuggingFaceSafetensorsDistributedMetadataFormat
        self.of_model.load(path, into={"model": dict(model.state_dict())}, metadata_format=form)


PEERS = {"optstate": Optstate, "DCP": Dcp, "torch_checkpointing": TorchCheckpointing}
