"""Hosts that are network namespaces, joined only to each other."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from conftest import run


@contextmanager
def joined_hosts(count):
    """Host i has the address 192.0.2.(i + 1) on its link "eth"."""
    switch, *names = (f"optstate-{os.getpid()}-{i}" for i in ["switch", *range(count)])
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", switch]).returncode:
        pytest.skip("network namespaces cannot be made here")
    try:
        run("ip", "-n", switch, *["link", "add", "hub", "up", "type", "bridge"])
        for i, name in enumerate(names):
            run("ip", "netns", "add", name)
            link = f"link add port{i} up master hub type veth peer eth netns {name}"
            run("ip", "-n", switch, *link.split())
            run("ip", "-n", name, "address", "add", f"192.0.2.{i + 1}/24", "dev", "eth")
            for link in ("eth", "lo"):
                run("ip", "-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in [*names, switch]:
            signal_host(name, signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", name])


def signal_host(name, number):
    processes = subprocess.run(["ip", "netns", "pids", name], capture_output=True).stdout.split()
    subprocess.run(["kill", f"-{number}", *processes], capture_output=True)


def torchrun_on(hosts, i, ranks, port):
    """The start of the command for host i."""
    place = [f"--nnodes={len(hosts)}", f"--node-rank={i}", f"--nproc-per-node={ranks}"]
    meeting = ["--master-addr=192.0.2.1", f"--master-port={port}", f"--local-addr=192.0.2.{i + 1}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *place, *meeting]
    return ["ip", "netns", "exec", hosts[i], *torchrun]
