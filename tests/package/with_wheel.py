"""The one wheel in dist/, beside PyTorch's own wheels and with no compiler. ./dev packages runs it.

It prints the seconds that docs/getting-started/install.md gives.
"""

import re
import shutil
import statistics
import sys
import time
import zipfile
from contextlib import chdir
from pathlib import Path
from tempfile import mkdtemp

import pytest
from conftest import ROOT, run
from docs.reader import follow
from environments import (
    assert_exports_only_its_own,
    assert_module_and_commands_work,
    venv_with_torch,
)
from tutorial import build_and_resume

VERSIONS = (ROOT / "cmake/torch_versions.txt").read_text().split()
OLDEST, BETWEEN, NEWEST = VERSIONS[0], VERSIONS[len(VERSIONS) // 2], VERSIONS[-1]
RELEASE = ROOT / "build-release"
TIMED_IMPORT = """
import time, torch
start = time.perf_counter()
import optstate
print(time.perf_counter() - start)
"""
# They reach the types that PyTorch shares through pybind11.
SHARDED = """
import optstate, torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
weights = {"w": torch.ones(3)}
optstate.Checkpoint(model=weights).save("sharded", ranks=optstate.Ranks(), progress=True)
assert optstate.read("sharded")["model"]["w"].sum() == 3

# This rests on PyTorch's counts of references.
weight = torch.zeros(3)
optstate.Checkpoint(model={"w": weight.detach()}).load("sharded", ranks=optstate.Ranks())
assert weight.sum() == 3
"""


@pytest.fixture(scope="module")
def wheel():
    found = ROOT.glob(f"dist/optstate-*-cp3{sys.version_info.minor}-*manylinux_2_28_*.whl")
    return max(found, key=lambda path: path.stat().st_mtime)


@pytest.fixture(autouse=True)
def leaves_no_gigabytes(tmp_path, monkeypatch):
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)
    yield
    shutil.rmtree(tmp_path)


def uv_install(user, *requirements):
    command = [RELEASE / "deps/bin/uv", "pip", "install", "--python", user / "python"]
    run(*command, "--cache-dir", RELEASE / "uv-cache", *requirements)


def venv_with(torch_version):
    """With the last patch release, though the wheel was built against the first."""
    run(sys.executable, "-m", "venv", "user")
    user = Path("user/bin").resolve()
    uv_install(user, f"torch=={torch_version}.*", "numpy")
    return user


def follow_the_quick_start(user):
    with chdir(mkdtemp(dir=".")):
        Path("bash").symlink_to(shutil.which("bash"))
        follow(ROOT / "docs/getting-started/quickstart-python.md", user, path=[Path.cwd()])


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("version", [OLDEST, BETWEEN, NEWEST])
def test_it_installs_with_no_compiler_and_runs_the_quick_start(
    wheel, version, installer, monkeypatch
):
    user = venv_with(version)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(user))
        start = time.perf_counter()
        run(user / "pip", "install", wheel) if installer == "pip" else uv_install(user, wheel)
        seconds = time.perf_counter() - start
    assert f"torch=={version}." in run(user / "pip", "freeze")
    assert_module_and_commands_work(user)
    follow_the_quick_start(user)
    imports = [float(run(user / "python", "-c", TIMED_IMPORT).split()[-1]) for _ in range(3)]
    print(f"\n{version}, {installer}: {seconds:.1f} s, import {statistics.median(imports):.3f} s")


def test_each_upgrade_of_pytorch_in_place_picks_its_own_build(wheel):
    user = venv_with(OLDEST)
    uv_install(user, wheel)
    for version in VERSIONS:
        uv_install(user, f"torch=={version}.*")
        assert_module_and_commands_work(user)
        run(user / "python", "-c", SHARDED, env={"GLOO_SOCKET_IFNAME": "lo"})
        folder = run(user / "optstate", "--cmake-dir").strip()
        assert folder.endswith(f"/torch{version}/cmake/optstate")


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_a_cpp_project_builds_against_it(wheel, version):
    user = venv_with(version)
    uv_install(user, wheel)
    assert_module_and_commands_work(user)
    build_and_resume("-Doptstate_DIR=" + run(user / "optstate", "--cmake-dir").strip())


def test_it_works_beside_a_cpu_build(wheel):
    user = venv_with_torch("user")
    run(user / "python", "-c", "import torch; assert torch.version.cuda is None")
    run(user / "pip", "install", wheel)
    assert_module_and_commands_work(user)
    run(user / "python", "-c", SHARDED, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_it_works_with_the_oldest_cpp_runtime_that_its_tag_allows(wheel):
    user = venv_with(NEWEST)
    uv_install(user, wheel)
    assert_module_and_commands_work(user, LD_PRELOAD=RELEASE / "old-runtime/lib/libstdc++.so.6")


def test_another_pytorch_is_told_the_versions_and_the_line_that_builds_for_it(wheel):
    run(sys.executable, "-m", "venv", "user")
    user = Path("user/bin").resolve()
    run(user / "pip", "install", "--no-deps", wheel)
    assert "pip install torch" in run(user / "optstate", "--version", status=1)
    torch = next(Path("user").glob("lib/*/site-packages")) / "torch"
    torch.mkdir()
    for name in ("__init__.py", "version.py"):
        (torch / name).write_text("__version__ = '2.99.0.dev20990101+cpu'")
    for command in ([user / "python", "-c", "import optstate"], [user / "optstate", "--version"]):
        said = run(*command, status=1)
        assert f"built for PyTorch {', '.join(VERSIONS)}. " in said
        assert said.splitlines()[-1].split()[:2] == ["pip", "install"]


def test_it_pins_no_minor_version_and_leaks_nothing(wheel):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall()
    metadata = next(Path().glob("*.dist-info/METADATA")).read_text()
    assert re.findall(r"^Requires-Dist: (torch\W.*)", metadata, re.M) == [f"torch>={OLDEST}"]
    assert len(list(Path("optstate/share/optstate/licenses").iterdir())) >= 11
    builds = [Path(f"optstate/lib/torch{version}") for version in VERSIONS]
    libraries = [next(b.glob(name)) for b in builds for name in ("liboptstate.so", "_core.*")]
    for library in libraries:
        assert_exports_only_its_own(library)
        # Some builds of PyTorch export parts of the C++ runtime, and others do not.
        wanted = run("nm", "--dynamic", "--undefined-only", "--just-symbols", library).split()
        assert [name for name in wanted if re.fullmatch(r"_Z[A-Z]{0,3}St[^@]*", name)] == []
    for file in filter(Path.is_file, Path("optstate").rglob("*")):
        assert bytes(ROOT) not in file.read_bytes(), file
