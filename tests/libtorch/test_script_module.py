"""A TorchScript module in a C++ trainer."""

import optstate
import pytest
import torch
from conftest import tool
from torch import nn, optim


class Counting(nn.Module):
    history: list[float]

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(()))
        self.calls = 0
        self.mean = torch.zeros(3)
        self.history = [0.5]

    def forward(self, x):
        self.calls += 1
        self.history.append(self.history[-1] / 2)
        self.total += 1
        self.mean = self.mean + self.linear.bias.detach()
        return self.linear(x) * self.history[-1] + self.mean / self.calls


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch cannot script a module")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("path", ["half.optstate", "half.pt", "half.safetensors"])
def test_a_script_module_resumes_in_cpp_and_loads_into_its_python_module(path):
    torch.jit.script(Counting()).save("first.pt")
    torch.jit.script(Counting()).save("second.pt")
    trainer = tool("script_trainer")
    trainer("first.pt", 4, "unbroken.optstate")
    trainer("first.pt", 2, path)
    trainer("second.pt", 2, "resumed.optstate", path)
    tool("optstate")("diff", "unbroken.optstate", "resumed.optstate")

    def loaded(file):
        model = Counting()
        optimizer = optim.SGD(model.named_parameters())
        optstate.Checkpoint().add("model", model).add("optimizer", optimizer).load(file)
        return model, optimizer

    model, optimizer = loaded(path)
    assert (model.calls, model.history) == (2, [0.5, 0.25, 0.125])
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.eye(3)).square().sum().backward()
        optimizer.step()
    final, _ = loaded("resumed.optstate")
    assert final.calls == 4
    torch.testing.assert_close([model.state_dict(), model.mean], [final.state_dict(), final.mean])
