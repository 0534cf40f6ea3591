"""Four hosts under torchrun, which are network namespaces that the test makes. `./dev tiers`."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from conftest import ROOT
from hosts import joined_hosts, signal_host, torchrun_on
from tiers.job import local_files, spoil, wipe

ROUNDS = int(os.environ.get("OPTSTATE_SOAK", "1"))
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "eth", "OMP_NUM_THREADS": "1"}
ENVIRONMENT["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), *sys.path])


@pytest.fixture
def cluster():
    with joined_hosts(4) as hosts, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        yield Cluster(hosts, memory)


def logged(kind, rank=0):
    lines = Path(f"log-{rank}").read_text().splitlines() if Path(f"log-{rank}").exists() else []
    words = (line.split() for line in lines)
    return [(int(each[1]), each[2]) for each in words if len(each) == 3 and each[0] == kind]


class Cluster:
    def __init__(self, hosts, memory):
        self.hosts, self.port = hosts, 29500
        self.folders = [f"{memory}/{i}" for i in range(4)]

    def launch(self, last, order=range(4)):
        self.port += 1
        trainer = Path(__file__).with_name("node_trainer.py")
        self.launchers = [
            subprocess.Popen(
                [*torchrun_on(self.hosts, i, 1, self.port), trainer, self.folders[own], str(last)],
                env=ENVIRONMENT,
            )
            for i, own in enumerate(order)
        ]

    def resume(self, order=range(4)):
        """Returns the step, once a later one is saved."""
        before = len(logged("resumed")), len(logged("saved"))
        self.launch(10**6, order)
        while len(logged("resumed")) == before[0] or len(logged("saved")) < before[1] + 2:
            assert [launcher.poll() for launcher in self.launchers] == [None] * 4
            time.sleep(0.05)
        return logged("resumed")[-1][0]

    def kill(self, first):
        """Returns the last step that a rank saw saved, and the last that any began to save."""
        time.sleep(random.uniform(0, 1.5))
        signal_host(self.hosts[first], signal.SIGKILL)
        time.sleep(random.uniform(0, 0.3))  # The others go on until they miss it.
        for host, launcher in zip(self.hosts, self.launchers, strict=True):
            signal_host(host, signal.SIGKILL)
            launcher.wait()
        return [max(logged(kind, i)[-1][0] for i in range(4)) for kind in ("saved", "trained")]

    def committed(self):
        files = (file for folder in self.folders for file in local_files(folder, name="manifest"))
        return sorted({int(file.parent.name[5:14]) for file in files})

    def durable(self):
        manifests = Path("run").glob("*/manifest.optstate")
        return max((int(file.parent.name[5:14]) for file in manifests), default=0)


def test_each_resume_is_exact_and_from_the_newest_step_that_can_be_had(cluster):
    assert cluster.resume() == 0
    order = list(range(4))
    for victim in random.sample(range(4), 4) * ROUNDS:
        saved, begun = cluster.kill(victim)
        wipe(cluster.folders[order[victim]])
        newest = cluster.committed()[-1]
        assert saved <= newest <= begun
        random.shuffle(order)
        assert cluster.resume(order) == newest

    while not cluster.durable():
        time.sleep(0.1)
    cluster.kill(1)
    newest = cluster.committed()[-1]
    spoil(*local_files(cluster.folders[order[1]], newest, "rank-1.*"))
    assert cluster.resume(order) == newest

    cluster.kill(1)
    for step in cluster.committed():  # Their replicas are the only copies left.
        for replica in local_files(cluster.folders[order[2]], step, "rank-1.*"):
            spoil(replica)
    wipe(cluster.folders[order[1]])
    expected = cluster.durable()
    assert cluster.resume(order) == expected

    cluster.kill(0)
    wipe(*cluster.folders)
    expected = cluster.durable()
    assert cluster.resume() == expected
    last = max(cluster.kill(3)[1], *(step for step, _ in logged("trained")))

    broken = [logged("resumed", i)[1:] + logged("trained", i) for i in range(4)]
    os.mkdir("unbroken")
    os.chdir("unbroken")
    cluster.launch(last + 1)
    assert [launcher.wait(600) for launcher in cluster.launchers] == [0] * 4
    for i, states in enumerate(broken):
        assert set(states) <= set(logged("trained", i))
