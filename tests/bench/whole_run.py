"""GPT-2 small with AdamW as a whole Checkpoint. It also runs on 0.2.0, for comparison.

usage: ./dev run python tests/bench/whole_run.py FOLDER
"""

import statistics
import sys
import tempfile
import time

import optstate
import torch

BLOCK = [(768,), (768,), (768, 2304), (2304,), (768, 768), (768,)]
BLOCK += [(768,), (768,), (768, 3072), (3072,), (3072, 768), (768,)]
SHAPES = [(50257, 768), (1024, 768), *BLOCK * 12, (768,), (768,)]


def median_of(action, rounds):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def trained(shapes):
    model = torch.nn.ParameterList(torch.randn(shape) for shape in shapes)
    optimizer = torch.optim.AdamW(model.named_parameters())
    for param in model:
        param.grad = torch.randn_like(param)
    optimizer.step()
    return optimizer, optstate.Checkpoint().add("model", model).add("optimizer", optimizer)


if __name__ == "__main__":
    optimizer, checkpoint = trained([(4,)] * len(SHAPES))
    figures = {"step on tiny tensors": median_of(optimizer.step, 301)}
    optimizer, checkpoint = trained(SHAPES)
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        figures["save"] = median_of(lambda: checkpoint.save(f"{folder}/run"), 7)
        checkpoint.load(f"{folder}/run")
        figures["load"] = median_of(lambda: checkpoint.load(f"{folder}/run"), 7)
    print(", ".join(f"{name} {seconds * 1e3:.2f} ms" for name, seconds in figures.items()))
