import struct

import torch
from torch import optim

# Each class with its conditional buffers off, and then on.
CONFIGURATIONS = [
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.Adam, {}),
    (optim.Adam, {"amsgrad": True, "lr": torch.tensor(0.01), "weight_decay": 0.1}),
    (optim.AdamW, {}),
    (optim.AdamW, {"amsgrad": True}),
    (optim.Adamax, {}),
    (optim.NAdam, {}),
    (optim.RAdam, {}),
    (optim.SparseAdam, {}),
    (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    (optim.Adadelta, {}),
    (optim.RMSprop, {}),
    (optim.RMSprop, {"momentum": 0.5}),
    (optim.RMSprop, {"centered": True}),
    (optim.Rprop, {}),
    (optim.ASGD, {}),
    (optim.Adafactor, {}),
    (optim.Muon, {"adjust_lr_fn": "match_rms_adamw"}),
    (optim.LBFGS, {"lr": 0.05, "max_iter": 3, "history_size": 4}),
    (optim.LBFGS, {"max_iter": 2, "line_search_fn": "strong_wolfe"}),
]


def label(value):
    if isinstance(value, dict):
        return "-".join(value)
    return getattr(value, "__name__", None)


def make_params(cls=None, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = {"a.weight": (6, 4), "b.weight": (6, 4), "wide": (3, 8), "b.bias": (6,)}
    if cls is optim.Muon:
        del shapes["b.bias"]
    return {name: torch.randn(shape).to(dtype).requires_grad_() for name, shape in shapes.items()}


def train(optimizer, params, steps, scheduler=None):
    def closure():
        optimizer.zero_grad()
        loss = sum(((p - 1).square().square() + p.sin()).sum() for p in params.values())
        loss.backward()
        if isinstance(optimizer, optim.SparseAdam):
            for p in params.values():
                p.grad = p.grad.to_sparse()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
        if scheduler:
            scheduler.step()


def trained(cls=optim.AdamW, steps=3, named=True, **options):
    params = make_params(cls)
    optimizer = cls(list(params.items() if named else params.values()), **options)
    train(optimizer, params, steps)
    return params, optimizer


def save_model(params, path="model.pt"):
    torch.save({"model": {name: p.detach() for name, p in params.items()}}, path)
    return path


def bits_of(tensor):
    flat = tensor.detach().resolve_conj().reshape(-1)
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same(a, b, where=""):
    """The same keys, types and bits."""
    assert type(a) is type(b), where
    if isinstance(a, torch.Tensor):
        assert (a.dtype, a.shape, a.layout) == (b.dtype, b.shape, b.layout), where
        if a.is_sparse:
            assert_same([a._indices(), a._values()], [b._indices(), b._values()], where)
        else:
            assert torch.equal(bits_of(a), bits_of(b)), where
    elif isinstance(a, dict):
        assert a.keys() == b.keys(), where
        for key in a:
            assert_same(a[key], b[key], f"{where}/{key}")
    elif isinstance(a, (list, tuple)):
        assert len(a) == len(b), where
        for i, (x, y) in enumerate(zip(a, b, strict=True)):
            assert_same(x, y, f"{where}/{i}")
    elif isinstance(a, float):
        assert struct.pack("d", a) == struct.pack("d", b), where
    else:
        assert a == b, where


def state_by_name(state_dict):
    groups = state_dict["param_groups"]
    names = {i: n for g in groups for i, n in zip(g["params"], g["param_names"], strict=True)}
    return {names[i]: state for i, state in state_dict["state"].items()}
