"""One rank of test_fsdp.py: fsdp_worker.py save|resume"""

import sys

import optstate
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer


class Run:
    def __init__(self, seed, sharded=True):
        torch.manual_seed(seed)
        # With three ranks, the last layer's two rows leave one shard empty.
        self.model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 2))
        if sharded:
            fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1 / seed)
        self.checkpoint = optstate.Checkpoint().add("model", self.model)
        self.checkpoint.add("optim", self.optimizer, self.model.named_parameters())

    def train(self, steps):
        for step in range(steps):
            self.optimizer.zero_grad()
            # Only rank 0's gradient is not zero, so their sum is the same on any number of ranks.
            weight = dist.get_world_size() * (dist.get_rank() == 0)
            self.model.set_gradient_divide_factor(dist.get_world_size())
            (self.model(torch.full((1, 5), step + 1.0)).square().sum() * weight).backward()
            self.optimizer.step()
        return self

    def dcp_state(self, **options):
        model, optim = get_state_dict(
            self.model, self.optimizer, options=StateDictOptions(**options)
        )
        return {"model": model, "optim": optim}

    def whole(self):
        def gathered(tensor):
            return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

        params = dict(self.model.named_parameters())
        return {
            "model": {name: gathered(p.detach()) for name, p in params.items()},
            "state": {
                name: {k: gathered(v) for k, v in self.optimizer.state[p].items()}
                for name, p in params.items()
            },
            "lr": self.optimizer.param_groups[0]["lr"],
        }


def keep(value, path):
    if dist.get_rank() == 0:
        torch.save(value, path)
    dist.barrier()


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def zero_stage_one(run):
    zero = ZeroRedundancyOptimizer(run.model.parameters(), torch.optim.AdamW, lr=0.5)
    return zero, optstate.Checkpoint().add("optim", zero.optim, run.model.named_parameters())


def save():
    run = Run(1).train(3)
    keep(run.whole(), "expected.pt")
    dcp.save(run.dcp_state(), checkpoint_id="nested")
    dcp.save(run.dcp_state(flatten_optimizer_state_dict=True), checkpoint_id="flattened")
    dcp.save(
        {"model": run.model.state_dict(), "optim": run.optimizer.state_dict()},
        checkpoint_id="numbered",
    )
    hooked = optstate.flatten(
        run.optimizer, run.optimizer.state_dict(), run.model.named_parameters()
    )
    dcp.save({"model": run.model.state_dict(), "optim": hooked}, checkpoint_id="hooked")
    with optstate.CheckpointDirectory("runs", ranks=optstate.Ranks()) as directory:
        directory.save_async(3, run.checkpoint)
        run.train(2)
    keep(run.whole(), "continued.pt")

    again = Run(2)
    again.checkpoint.load("runs/step-000000003.optstate")
    assert_equal(again.train(2).whole(), torch.load("continued.pt"))

    plain = Run(1, sharded=False)
    zero, checkpoint = zero_stage_one(plain)
    checkpoint.load_entry("nested", "optim", ranks=optstate.Ranks())
    assert 0 < len(zero.optim.state) < 4
    checkpoint.save("zero", ranks=optstate.Ranks())


def resume():
    expected = torch.load("expected.pt")
    for path, steps in (
        ("runs/step-000000003.optstate", 0),
        ("nested", 1),
        ("flattened", 0),
        ("merged.pt", 0),
    ):
        run = Run(2).train(steps)
        run.checkpoint.load(path)
        assert_equal(run.whole(), expected)
        torch.testing.assert_close(run.train(2).whole(), torch.load("continued.pt"))

    run = Run(3)
    run.checkpoint.load_entry("zero", "optim")
    assert_equal(run.whole()["state"], expected["state"])

    for path in ("ours-as-dcp", "cpp-as-dcp"):
        run = Run(2)
        state = run.dcp_state()
        dcp.load(state, checkpoint_id=path)
        set_state_dict(
            run.model,
            run.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )
        assert_equal(run.whole(), expected)

    try:
        policy = "require_equal" if dist.get_rank() == 1 else "take_saved"
        Run(2).checkpoint.load("nested", policies={"lr": policy})
    except optstate.Error as error:
        texts = [None] * dist.get_world_size()
        dist.all_gather_object(texts, str(error))
        keep(texts, "errors.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    {"save": save, "resume": resume}[sys.argv[1]]()
    dist.destroy_process_group()
