"""A torchrun job on separate hosts, which are network namespaces that the test makes."""

import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import BUILD, optstate, run
from hosts import joined_hosts, signal_host, torchrun_on

TRAINER = BUILD / "bin/sharded_trainer"
LAST = 1000


@pytest.fixture
def hosts():
    with joined_hosts(2) as names:
        yield names


def launch(hosts, ranks_on_each, port):
    def on_host(i):
        torchrun = torchrun_on(hosts, i, ranks_on_each[i], port)
        command = [*torchrun, "--no-python", TRAINER, "run", str(LAST)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    return [on_host(0), on_host(1)]


def saves_under_way():
    steps = sorted(Path("run").glob("step-*"))
    return [
        s for s in steps[1:][-1:] if [*s.glob("rank-*")] and not (s / "manifest.optstate").exists()
    ]


def test_a_host_dies_in_mid_save_and_other_ranks_resume_exactly(hosts):
    run(TRAINER, "unbroken", LAST)
    launchers = launch(hosts, (2, 2), 29500)
    while True:
        assert [launcher.poll() for launcher in launchers] == [None, None]
        if saves_under_way():
            signal_host(hosts[1], signal.SIGSTOP)
            time.sleep(0.5)
            if saves_under_way():  # So it lacks a file or a word from the stopped host.
                break
            signal_host(hosts[1], signal.SIGCONT)
    for host, launcher in reversed([*zip(hosts, launchers, strict=True)]):
        signal_host(host, signal.SIGKILL)
        launcher.communicate()
    complete = max(path.parent.name for path in Path("run").glob("*/manifest.optstate"))

    launchers = launch(hosts, (1, 2), 29501)
    said = [launcher.communicate(timeout=600)[0] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [0, 0]
    assert f"resumed from step {int(complete[5:14])} on 3 ranks" in said[0]
    name = f"step-{LAST:09}.optstate"
    assert optstate("diff", f"unbroken/{name}", f"run/{name}") == "no differences\n"
