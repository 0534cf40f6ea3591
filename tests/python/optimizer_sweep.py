"""Resumes optimizers in a fresh build and over a live one, beside stock PyTorch."""

import copy
import inspect
import io
import warnings

import numpy
import optstate
import torch


class Run:
    def __init__(self, cls, options):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(
            torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4)
        )
        self.named = dict(self.model.named_parameters())
        self.optimizer = self.build(cls, options)
        self.checkpoint = optstate.Checkpoint().add("model", self.model)
        is_optimizer = isinstance(self.optimizer, torch.optim.Optimizer)
        self.checkpoint.add("optimizer", self.optimizer, self.named if is_optimizer else None)
        self.checkpoint.add("random", torch.default_generator)
        self.needs_graph = any(word in cls.__name__.lower() for word in ("hessian", "sophia"))

    def build(self, cls, options):
        params = list(self.named.values())
        names = list(inspect.signature(cls.__init__).parameters)
        if cls is torch.optim.Muon:
            return cls(params[::2], **options)
        if "base_optimizer" in names:
            first = [self.model] if names[1] == "model" else []
            return cls(*first, params, base_optimizer=torch.optim.AdamW, **options)
        if names[1] in ("optimizer", "base"):
            return cls(torch.optim.AdamW(params), **options)
        if "muon" in cls.__name__.lower() or cls.__name__ == "AdaGO":
            params = [
                {"params": params[::2], "use_muon": True},
                {"params": params[1::2], "use_muon": False},
            ]
        if "num_iterations" in names:
            options = {"num_iterations": 100, **options}
        return cls(self.model if names[1] == "model" else params, **options)

    def closure(self):
        for param in self.named.values():
            param.grad = None
        loss = (self.model(self.batch) - 1).square().mean()
        if hasattr(self.optimizer, "fp32_params"):  # It takes new gradients in no other way.
            self.optimizer.backward(loss)
        else:
            loss.backward(create_graph=self.needs_graph)
        if isinstance(self.optimizer, torch.optim.SparseAdam):
            for param in self.named.values():
                param.grad = param.grad.to_sparse()
        return loss

    def train(self, steps):
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        for _ in range(steps):
            self.batch = torch.randn(5, 6)
            numpy.random.seed(torch.randint(1 << 30, ()).item())  # Kron draws from it.
            self.closure()
            self.optimizer.step(self.closure)
        return torch.cat([p.detach().flatten() for p in self.named.values()]).view(torch.int32)

    def stock_save(self):
        buffer = io.BytesIO()
        torch.save(
            [self.model.state_dict(), self.optimizer.state_dict(), torch.get_rng_state()], buffer
        )
        return buffer.getvalue()

    def stock_load(self, data):
        model, optimizer, random = torch.load(io.BytesIO(data), weights_only=False)
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)
        torch.set_rng_state(random)


def resumed(cls, options, is_live, is_stock, steps):
    """The outcome, and what was said."""
    run = Run(cls, copy.deepcopy(options))
    run.train(steps)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            saved = run.stock_save() if is_stock else run.checkpoint.save("sweep.optstate")
            expected = run.train(5)
            run = run if is_live else Run(cls, copy.deepcopy(options))
            run.stock_load(saved) if is_stock else run.checkpoint.load("sweep.optstate")
        except Exception as error:
            assert is_stock or isinstance(error, optstate.Error), f"{cls.__name__}: {error!r}"
            return "refused", str(error)
    said = "; ".join(str(w.message) for w in caught if str(w.message).startswith("optstate"))
    try:
        is_exact = run.train(5).equal(expected)
    except Exception as error:
        is_exact, said = False, said and f"{said}; then {error}"
    if is_exact:
        return "exact, but warned" if said else "exact", said
    return "warned" if said else "diverged", said


def steps_repeatably(cls, options):
    try:
        return (
            Run(cls, copy.deepcopy(options))
            .train(12)
            .equal(Run(cls, copy.deepcopy(options)).train(12))
        )
    except Exception:
        return False


def optimizers_in(module):
    found = (getattr(module, name) for name in dir(module))
    return [
        c
        for c in found
        if inspect.isclass(c)
        and hasattr(c, "step")
        and hasattr(c, "zero_grad")
        and c is not torch.optim.Optimizer
        and not issubclass(c, torch.nn.Module)
    ]
