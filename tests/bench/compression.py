"""Fine-tunes distilgpt2 on this manual, and measures compression on its weights and AdamW state."""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import optstate
import peer
import torch

MODEL = "distilbert/distilgpt2"
STEPS, LENGTH = 20, 256


def trained():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_kernels=False).train()
    pages = sorted((Path(__file__).parents[2] / "docs").rglob("*.md"))
    text = "\n".join(page.read_text() for page in pages)
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for row in tokens.input_ids.split(LENGTH, dim=1)[:STEPS]:
        model(row, labels=row).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    params = dict(model.named_parameters())
    moments = {name: optimizer.state[param] for name, param in params.items()}
    return {"model": {name: param.detach() for name, param in params.items()}, "moments": moments}


def in_bf16(tree):
    if isinstance(tree, dict):
        return {key: in_bf16(value) for key, value in tree.items()}
    return tree.bfloat16()


def seconds_of(action, *arguments, **options):
    peer.warm_free_memory()
    start = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start


def measure_on_disk(state, folder):
    times = {}
    for _ in range(3):
        for compress in (False, True):
            file = folder / f"{compress}.optstate"
            file.unlink(missing_ok=True)
            saving = seconds_of(optstate.write, file, state, compress=compress)
            cold = seconds_of(optstate.read, file)
            with file.open("rb") as opened:  # Into the page cache.
                while opened.read(1 << 20):
                    pass
            times.setdefault(compress, []).append((saving, cold, seconds_of(optstate.read, file)))
    plain, packed = ((folder / f"{each}.optstate").stat().st_size for each in times)
    print(f"  size: {packed / plain:.3f} of {plain / 1e6:.0f} MB")
    for index, what in enumerate(("save", "cold load", "warm load")):
        plain, packed = (statistics.median(row[index] for row in rows) for rows in times.values())
        print(f"  {what} on disk: {packed:.2f} s, and {plain:.2f} s uncompressed", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True)
    parser.add_argument("--state", type=Path, help="keeps the trained state for the next run")
    parser.add_argument("--only", type=int, help="the number of one kind of state, from 0")
    parser.add_argument("--folder", help="on the disk to measure")
    arguments = parser.parse_args()
    is_kept = arguments.state and arguments.state.exists()
    fp32 = optstate.read(arguments.state) if is_kept else trained()
    if arguments.state and not is_kept:
        optstate.write(arguments.state, fp32)
    mixed = {**in_bf16(fp32), "masters": fp32["model"]}
    states = {
        "fp32": fp32,
        "bf16 weights and moments, fp32 masters": mixed,
        "bf16 weights, fp32 masters and moments": {**mixed, "moments": fp32["moments"]},
    }
    for number, (name, state) in enumerate(states.items()):
        if arguments.only not in (None, number):
            continue
        print(name, flush=True)
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            measure_on_disk(state, Path(folder))
            program = arguments.bin / "bench_compression"
            subprocess.run([program, f"{folder}/True.optstate"], check=True)


if __name__ == "__main__":
    main()
