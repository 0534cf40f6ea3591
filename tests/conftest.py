import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("OPTSTATE_BUILD", ROOT / "build"))
SKIPPED = 77  # The status that tests/CMakeLists.txt gives CTest as SKIP_RETURN_CODE.
# A killed process leaves OpenMP's mark in /dev/shm, which would abort the next with its number.
os.environ["KMP_DUPLICATE_LIB_OK"] = "TRUE"


def pytest_sessionfinish(session, exitstatus):
    """A file that was wholly skipped has not passed."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")

    def files(outcome):
        return {report.nodeid.partition("::")[0] for report in reporter.stats.get(outcome, [])}

    untested = files("skipped") - files("passed")
    if untested and exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        reporter.write_line(f"\nwholly skipped: {', '.join(sorted(untested))}")
        session.exitstatus = SKIPPED


def run(*command, status=0, **options):
    """Runs a program, checks its exit status, and returns all that it printed."""
    words = [str(word) for word in command]
    result = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    output = result.stdout.decode()
    assert result.returncode == status, f"{' '.join(words)}\n{output}"
    return output


def tool(name):
    return lambda *arguments, **options: run(BUILD / "bin" / name, *arguments, **options)


optstate = tool("optstate")
optstatec = tool("optstatec")
driver = tool("interop_driver")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ranks(monkeypatch):
    """A group of one."""
    import torch.distributed as dist
    from optstate import Ranks

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield Ranks()
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    pytest.importorskip("s3fs")
    if shutil.which("weed") is None:
        pytest.skip("SeaweedFS is not installed")
    from storage.s3_server import seaweedfs

    folder = tmp_path_factory.mktemp("seaweedfs")
    with seaweedfs(folder) as port:
        yield port
    shutil.rmtree(folder)


def torchrun(size, *command, **options):
    """On loopback."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", size]
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return run(*launcher, *address, *command, env=environment, timeout=600, **options)
