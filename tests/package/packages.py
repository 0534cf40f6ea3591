"""The other ways to get optstate, each from outside the checkout. `./dev packages` runs these.

The git URLs give the last commit, not the working tree.
"""

import os
import re
import sys
from pathlib import Path

import pytest
from conftest import BUILD, ROOT, run
from tutorial import build_and_resume, write_tutorial

RESUME = """
import optstate, torch
def build():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    return model, torch.optim.AdamW(model.named_parameters())
def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(3)).square().sum().backward()
    optimizer.step()
first, second = build(), build()
step(*first)
optstate.save("run.optstate", first[1])
second[0].load_state_dict(first[0].state_dict())
optstate.load("run.optstate", second[1])
step(*first), step(*second)
assert first[0].weight.equal(second[0].weight)
print(optstate.__file__)
"""


def test_find_package_from_a_cpack_archive():
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", "packed")
    (archive,) = Path("packed").glob("optstate-*.tar.gz")
    run("tar", "-xzf", archive)
    prefix = archive.name.removesuffix(".tar.gz")
    write_tutorial()
    build_and_resume(prefix)
    assert "ok" in run(f"{prefix}/bin/optstate", "verify", "lion.optstate")


def test_fetch_content_from_a_git_url():
    project = write_tutorial()["CMakeLists.txt"]
    page = (ROOT / "docs/install.md").read_text()
    (fetch,) = re.findall(r"^```cmake\n(include\(FetchContent.*?)^```", page, re.M | re.DOTALL)
    head = run("git", "-C", ROOT, "rev-parse", "HEAD").strip()
    fetch = fetch.replace("REPOSITORY_URL", ROOT.as_uri()).replace("COMMIT", head)
    Path("CMakeLists.txt").write_text(project.replace("find_package(optstate REQUIRED)", fetch))
    build_and_resume()
    targets = run("cmake", "--build", "build", "--target", "help")
    assert "optstatec" in targets and "unit_tests" not in targets and "python" not in targets


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_install_gives_the_module_and_both_commands(source):
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    run(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", "venv")
    pip = ["venv/bin/python", "-m", "pip"]
    offline = ["--no-build-isolation", "--no-deps", "--no-index"]
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", *offline, ROOT, env=clean)
        (wanted,) = Path().glob("optstate-*.whl")
    run(*pip, "install", *offline, wanted, env=clean)
    module = Path(run("venv/bin/python", "-c", RESUME, env=clean).strip())
    assert module.is_relative_to(Path.cwd()) and module.with_name("py.typed").exists()
    assert "adamw, 1 group" in run("venv/bin/optstate", "inspect", "run.optstate", env=clean)
    write_tutorial()
    run("venv/bin/optstatec", "lion.fbs", "-o", "generated", env=clean)
    assert "struct Lion" in Path("generated/lion.hpp").read_text()
