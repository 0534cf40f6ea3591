"""`pip install` of the working tree, from outside it. ./dev pip-install runs it."""

import shutil
from pathlib import Path

from conftest import ROOT, run
from docs.reader import follow
from environments import assert_module_and_commands_work, venv_with_torch
from tutorial import build_and_resume


def copy_of_the_sources(folder):
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def test_pip_installs_a_module_commands_and_a_library_that_need_no_sources(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    sources, user = copy_of_the_sources(Path("sources").resolve()), venv_with_torch("user")
    # The other tests run optimized code. Without that, this build takes half as long.
    settings = ["CMAKE_CXX_FLAGS_RELEASE=-O0", "OPTSTATE_FETCH=OFF"]
    run(user / "pip", "install", sources, *(f"-Ccmake.define.{each}" for each in settings))
    shutil.rmtree(sources)

    assert_module_and_commands_work(user)
    build_and_resume(
        "-Doptstate_DIR=" + run(user / "python", "-m", "optstate", "--cmake-dir").strip()
    )
    follow(ROOT / "docs/getting-started/quickstart-python.md", user)
