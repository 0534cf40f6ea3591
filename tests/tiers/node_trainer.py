"""One rank of slow_hosts.py. It logs each state before its save, and each save that returned.

usage: node_trainer.py LOCAL LAST
"""

import os
import sys

import torch.distributed as dist
from tiers.job import Job, directory, rank

dist.init_process_group("gloo")
job = Job(width=1024)
with (
    open(f"log-{rank()}", "a", buffering=1) as log,
    directory([sys.argv[1]] * 4, replicas=1, durable_every=10) as run,
):
    print("resumed", run.resume(job.checkpoint).step or 0, job.digest(), file=log)
    while job.step < int(sys.argv[2]):
        print("trained", *job.train().popitem(), file=log)
        (run.save if job.step % 3 else run.save_async)(job.step, job.checkpoint)
        if job.step % 3:
            print("saved", job.step, "-", file=log)
dist.barrier()
os._exit(0)
