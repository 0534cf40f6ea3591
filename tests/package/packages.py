"""The ways to get optstate, each from outside the checkout, with the system's compiler and the
PyTorch wheel of the environment that runs this. `./dev packages` runs these.

The git URLs give the last commit, not the working tree. Nothing is fetched from its makers: the
fetching is tested against local repositories, made from Debian's source packages.
"""

import os
import re
import shutil
import sys
import zipfile
from contextlib import chdir
from pathlib import Path
from tempfile import mkdtemp

import pytest
import torch
from conftest import ROOT, run
from docs.reader import follow
from environments import (
    TORCH,
    assert_exports_only_its_own,
    assert_module_and_commands_work,
    venv_with_torch,
)
from local_sources import NAMES, local_repositories
from tutorial import build_and_resume, follow_the_quick_start_into_python, write_tutorial

URL = f"git+{ROOT.as_uri()}"
MINOR = ".".join(torch.__version__.split(".")[:2])
PLATFORM = r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so|ld-linux"


@pytest.fixture(scope="module", autouse=True)
def makers_are_out_of_reach():
    assert ".deps" not in os.environ["PATH"] + os.environ.get("CMAKE_PREFIX_PATH", "")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GIT_CONFIG_COUNT", "1")
        patch.setenv("GIT_CONFIG_KEY_0", "url.file:///nowhere/.insteadOf")
        patch.setenv("GIT_CONFIG_VALUE_0", "https://")
        yield


def test_pip_builds_a_wheel_for_the_pytorch_that_is_there_and_it_needs_nothing_else():
    builder = venv_with_torch("builder")
    run(builder / "pip", "install", "--upgrade", "pip")
    log = run(builder / "pip", "wheel", "--verbose", "--no-deps", URL)
    assert "Collecting torch" not in log
    (wheel,) = Path().glob("optstate-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(n for n in names if n.endswith("/METADATA"))).decode()
    assert re.findall(r"Requires-Dist: ([^;\n]*)$", metadata, re.M) == [
        f"torch=={MINOR}.*",
        "tqdm>=4.60",
    ]
    licensed = {name.split("/")[-2] for name in names if "share/optstate/licenses/" in name}
    assert licensed >= set(NAMES) - {"pfr"}

    shutil.rmtree("builder")
    user = venv_with_torch("user")
    run(user / "pip", "install", wheel)
    package = assert_module_and_commands_work(user)
    build = package / f"lib/torch{MINOR}"
    for binary in [*package.glob("bin/*"), build / "optstate", *package.rglob("*.so")]:
        dynamic = run("readelf", "--dynamic", binary)
        for needed in re.findall(r"NEEDED.*\[(.*)\]", dynamic):
            is_carried = (build / needed).exists()
            assert is_carried or re.match(rf"lib(torch|c10)|{PLATFORM}", needed), binary
        for folders in re.findall(r"R(?:UN)?PATH.*\[(.*)\]", dynamic):
            assert all(folder.startswith("$ORIGIN") for folder in folders.split(":")), binary
    loaded = run("ldd", build / "liboptstate.so", package / "bin/optstatec")
    assert re.findall(r"lib(?:flatbuffers|deflate|z|zstd)\.so\S* => /(?:usr/)?lib", loaded) == []
    assert_exports_only_its_own(build / "liboptstate.so")

    folder = run(user / "python", "-m", "optstate", "--cmake-dir").strip()
    build_and_resume(f"-Doptstate_DIR={folder}", "-DCMAKE_IGNORE_PATH=/usr/include")

    for page in ("quickstart-python", "resume", "tutorial"):
        with chdir(mkdtemp(dir=".")):
            follow(ROOT / f"docs/getting-started/{page}.md", user)
    with chdir(mkdtemp(dir=".")):
        follow_the_quick_start_into_python(user)


def test_pip_install_with_no_pytorch_ends_with_a_matching_pair():
    run(sys.executable, "-m", "venv", "empty")
    run("empty/bin/pip", "install", URL)
    assert "No broken requirements" in run("empty/bin/pip", "check")
    assert_module_and_commands_work(Path("empty/bin").resolve())
    shutil.rmtree("empty")


def test_uv_builds_the_source_distribution_as_the_manual_says(monkeypatch):
    run(sys.executable, "-m", "venv", "user")  # uv does not see packages that are linked in.
    user = Path("user/bin").resolve()
    run(user / "pip", "install", "uv", "torch", "numpy")
    run(ROOT / "dev", "sdist")
    sdist = max(ROOT.glob("dist/optstate-*[0-9].tar.gz"), key=lambda path: path.stat().st_mtime)
    Path("sources").mkdir()
    run("tar", "-xzf", sdist, "-C", "sources", "--strip-components=1")
    manual = (ROOT / "docs/getting-started/install.md").read_text()
    (line,) = re.findall(r"^uv pip install .*no-build-isolation.*", manual, re.MULTILINE)
    monkeypatch.setenv("VIRTUAL_ENV", str(user.parent))
    monkeypatch.setenv("PATH", f"{user}:{os.environ['PATH']}")
    run("bash", "-ec", line, cwd="sources")
    shutil.rmtree("sources")
    assert_module_and_commands_work(user)
    shutil.rmtree("user")


def test_with_no_network_all_that_is_missing_is_named_at_once():
    hidden = ["-DCMAKE_IGNORE_PATH=/usr/include;/include", "-DIconv_IS_BUILT_IN=ON"]
    said = " ".join(run("cmake", "-S", ROOT, "-B", "build", *hidden, status=1).split())
    manual = (ROOT / "docs/getting-started/install.md").read_text()
    (line,) = re.findall(r"^(?:sudo )?apt-get install .*", manual, re.MULTILINE)
    listed = re.search(r"apt-get install (.*) conda install -c conda-forge flatbuffers", said)[1]
    assert len(listed.split()) == 10
    assert set(listed.split()) <= set(line.split())
    off = run("cmake", "-S", ROOT, "-B", "off", *hidden, "-DOPTSTATE_FETCH=OFF", status=1)
    assert "Fetching" not in off


def test_fetch_content_with_pip_s_pytorch_and_no_dependency_on_the_system():
    project = write_tutorial()["CMakeLists.txt"]
    page = (ROOT / "docs/getting-started/install.md").read_text()
    (fetch,) = re.findall(r"^```cmake\n(include\(FetchContent.*?)^```", page, re.M | re.DOTALL)
    head = run("git", "-C", ROOT, "rev-parse", "HEAD").strip()
    fetch = fetch.replace(
        "SOURCE_DIR ${CMAKE_SOURCE_DIR}/optstate", f"GIT_REPOSITORY {ROOT.as_uri()} GIT_TAG {head}"
    )
    Path("CMakeLists.txt").write_text(project.replace("find_package(optstate REQUIRED)", fetch))
    hidden = ["-DCMAKE_IGNORE_PATH=/usr/include;/include", "-DIconv_IS_BUILT_IN=ON"]
    build_and_resume(*hidden, *local_repositories(Path("sources")))
    used = next(Path("build").rglob("main.cpp.o.d")).read_text()
    assert "fetched/hana" in used
    assert "/usr/include/boost" not in used
    targets = run("cmake", "--build", "build", "--target", "help")
    assert "optstatec" in targets
    assert "unit_tests" not in targets

    run("cmake", "--install", "build", "--prefix", "installed")
    shutil.rmtree("build")
    write_tutorial()
    build_and_resume(*hidden, f"-DCMAKE_PREFIX_PATH={Path('installed').resolve()}")
    assert (
        "installed/include/optstate/third_party" in next(Path("build").rglob("*.o.d")).read_text()
    )


def test_find_package_from_a_cpack_archive_against_a_libtorch_tree():
    # The zip has these folders of the wheel. This build is for CUDA, whose toolkit stays hidden.
    Path("libtorch").mkdir()
    for folder in ("include", "lib", "share"):
        Path("libtorch", folder).symlink_to(TORCH / folder)
    alone = ["-DCMAKE_DISABLE_FIND_PACKAGE_Python3=ON", "-D_optstate_nvcc=OFF"]
    tree = Path("libtorch").resolve()
    run("cmake", "-S", ROOT, "-B", "out", f"-DCMAKE_PREFIX_PATH={tree}", *alone)
    run("cmake", "--build", "out")
    run("cpack", "--config", "out/CPackConfig.cmake", "-B", "packed")
    shutil.rmtree("out")
    (archive,) = Path("packed").glob("optstate-*.tar.gz")
    run("tar", "-xzf", archive)
    prefix = Path(archive.name.removesuffix(".tar.gz")).resolve()
    write_tutorial()
    build_and_resume(f"-DCMAKE_PREFIX_PATH={prefix};{tree}", *alone)
    assert "ok" in run(prefix / "bin/optstate", "verify", "lion.optstate")
