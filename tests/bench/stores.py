"""Measures saves and loads against an S3 server on loopback, for the manual.

Each measurement runs in a process of its own, which has connected before the clock starts.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import optstate
import peer
import torch

sys.path.append(str(Path(__file__).parents[1] / "storage"))

MIB = 1 << 20
PART, THREADS = 8 * MIB, 8
RELOAD = "load over live state"
CONTENDERS = ("optstate", "client", "torch")


def status_bytes(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def move_bytes(client, operation, size):
    """With no tensors, names or checks. It sends one buffer again and again, and keeps nothing."""
    where = {"Bucket": "bucket", "Key": "client"}
    starts = range(0, size, PART)
    noise = torch.rand(PART // 4).numpy().tobytes() if operation == "save" else b""

    def send(start):
        number = start // PART + 1
        body = noise[: size - start]
        answer = client.call_s3("upload_part", PartNumber=number, Body=body, **where)
        return {"PartNumber": number, "ETag": answer["ETag"]}

    def fetch(start):
        return len(client.cat_file("bucket/client", start=start, end=min(start + PART, size)))

    with ThreadPoolExecutor(THREADS) as pool:
        if operation == "load":
            assert sum(pool.map(fetch, starts)) == size
            return
        where["UploadId"] = client.call_s3("create_multipart_upload", **where)["UploadId"]
        parts = {"Parts": list(pool.map(send, starts))}
        client.call_s3("complete_multipart_upload", MultipartUpload=parts, **where)


def measure(operation, contender, workload, factor, options):
    """Prints the seconds, and the bytes of memory beyond the state. Those include the client's."""
    shapes = [(math.ceil(rows * factor), *rest) for rows, *rest in peer.shapes_of(workload)]
    params = [torch.empty(shape, requires_grad=True) for shape in shapes]
    size = sum(2 * param.nbytes for param in params)
    optimizer = torch.optim.AdamW(params)
    if operation != "load" and contender != "client":
        peer.fill_state(optimizer, params)
    new_state = size if operation == "load" and contender != "client" else 0
    operation = "load" if operation == RELOAD else operation
    before = status_bytes("VmRSS")
    import s3fs

    url = f"s3://bucket/{contender}"
    if contender == "optstate":
        optstate.CheckpointDirectory(
            "s3://bucket/greeting", read_only=True, storage_options=options
        )
    else:
        client = s3fs.S3FileSystem(**options)
        client.call_s3("list_objects_v2", Bucket="bucket", Prefix="greeting")
    peer.warm_free_memory()
    Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    if contender == "optstate":
        call = getattr(optstate, operation)
        call(url, optimizer, peer.names_of(optimizer), storage_options=options)
    elif contender == "client":
        move_bytes(client, operation, size)
    elif operation == "save":
        with client.open(url, "wb") as file:
            torch.save(optimizer.state_dict(), file)
    else:
        with client.open(url, "rb") as file:
            optimizer.load_state_dict(torch.load(file))
    seconds = time.perf_counter() - start
    print(json.dumps([seconds, status_bytes("VmHWM") - before - new_state]))


def measured(*case):
    command = [sys.executable, __file__, "--one", json.dumps(case)]
    return json.loads(subprocess.check_output(command))


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_table(port, runs, scale):
    from s3_server import Proxy, options_for, s3fs

    options = options_for(port)
    row("", "optstate", "s3fs alone", "`torch.save`, `torch.load`")
    print("|---" * 4 + "|")
    memory = {}
    for operation in ("save", "load", RELOAD):
        rounds = [
            [measured(operation, contender, "gpt2", scale, options) for contender in CONTENDERS]
            for _ in range(runs)
        ]
        samples = list(zip(*rounds, strict=True))
        medians = [statistics.median(seconds for seconds, _ in each) for each in samples]
        row(f"gpt2: {operation}", *(f"{seconds:.2f} s" for seconds in medians))
        memory[operation] = [max(extra for _, extra in each) for each in samples]
    for operation, extras in memory.items():
        row(f"gpt2: memory beyond the state, {operation}", *(f"{e // MIB} MiB" for e in extras))
    for operation in ("save", "load"):
        _, extra = measured(operation, "optstate", "gpt2", 10 * scale, options)
        row(f"the same at ten times the bytes, {operation}", f"{extra // MIB} MiB", "", "")
    s3fs.S3FileSystem(**options).rm_file("bucket/optstate")
    for operation in ("save", "load"):
        counts = []
        for contender in CONTENDERS:
            with Proxy(port) as proxy:
                measured(operation, contender, "many", 1, options_for(proxy.server_port))
            counts.append(sum("greeting" not in request.key for request in proxy.requests))
        row(f"many: requests to {operation}", *map(str, counts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="of gpt2's bytes; 1 needs 12 GB")
    parser.add_argument("--folder", help="for the server's data")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return measure(*arguments.one)
    from s3_server import seaweedfs

    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as folder,
        seaweedfs(Path(folder)) as port,
    ):
        print_table(port, arguments.runs, arguments.scale)


if __name__ == "__main__":
    main()
