"""One rank of test_protocol.py."""

import optstate
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard


class Failing:
    """On rank 1 only."""

    def __init__(self, method):
        self.method = method if dist.get_rank() == 1 else None

    def state_dict(self):
        if self.method == "state_dict":
            raise KeyError("gone")
        return {"value": 1}

    def load_state_dict(self, state):
        if self.method == "load_state_dict":
            self.method = None
            raise KeyError("gone")


class SumsWeights(torch.optim.SGD):
    """Its load is collective, and only rank 0 reads the weights."""

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.total = torch.zeros(())
        if dist.get_rank() == 0:
            self.total += self.param_groups[0]["params"][0].detach().sum()
        dist.all_reduce(self.total)


def refusal(call):
    with pytest.raises(optstate.Error) as raised:
        call()
    assert "\\x0a" not in str(raised.value)
    assert ".py" not in str(raised.value)
    return raised.value


dist.init_process_group("gloo")
ranks = optstate.Ranks()
model = fully_shard(nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (2,)))
unnamed = torch.optim.SGD(model.parameters())
names = list(model.named_parameters())[: 2 - dist.get_rank()]
error = refusal(lambda: optstate.save("run", unnamed, names))
assert (error.code, error.problems[0].path) == ("missing", ("param_groups[0].params[1]",))

error = refusal(lambda: optstate.Checkpoint().add("f", {"f": print}).save("run", ranks=ranks))
assert (error.code, error.problems[0].path) == ("unsupported", ("f",))

failing = optstate.Checkpoint().add("model", model).add("x", Failing("state_dict"))
assert "KeyError: 'gone'" in str(refusal(lambda: failing.save("run")))

failing = optstate.Checkpoint().add("model", model).add("x", Failing("load_state_dict"))
failing.save("run")
assert refusal(lambda: failing.load("run")).code == "bad_value"

source, target = nn.Linear(2, 2), nn.Linear(2, 2)
dist.broadcast(source.weight.data, 0)
dist.broadcast(source.bias.data, 0)
for each, call in ((source, "save"), (target, "load")):
    optimizer = SumsWeights(each.named_parameters())
    checkpoint = optstate.Checkpoint().add("model", each).add("optimizer", optimizer)
    getattr(checkpoint, call)("sums", ranks=ranks)
assert optimizer.total == source.weight.sum()

dist.barrier()
print("rank passed")
dist.destroy_process_group()
