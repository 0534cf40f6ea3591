"""Builds the manual's C++ projects outside the checkout, against an install."""

import re
import sys
from pathlib import Path

from conftest import BUILD, ROOT, run
from docs.extract import blocks
from tutorial import build_and_resume, follow_the_quick_start_into_python, write_tutorial


def test_the_cpp_quick_start_resumes_and_trades_checkpoints_with_python():
    run("cmake", "--install", BUILD, "--prefix", "installed")
    programs = Path("installed/bin").resolve()
    follow_the_quick_start_into_python(programs, '-DCMAKE_PREFIX_PATH="$PWD/installed"')


def test_the_tutorial_builds_and_resumes_against_an_install_that_was_moved():
    run("cmake", "--install", BUILD, "--prefix", "installed")
    Path("installed").rename("moved here")
    files = write_tutorial()
    Path("lion.fbs").unlink()
    run(sys.executable, "train.py")
    assert Path("lion.fbs").read_text() == files["lion.fbs"]
    command = "moved here/bin/optstate"
    assert "follows the rules of my_lion" in run(command, "verify", "step-10.optstate")
    build_and_resume(f"-DCMAKE_PREFIX_PATH={Path('moved here').resolve()}")
    run("build/trainer", "continued.optstate", 10, "step-10.optstate")
    run(command, "diff", "continued.optstate", "step-20.optstate")
    run(command, "diff", "continued.optstate", "step-10.optstate", status=1)
    assert "my_lion, 1 group" in run(command, "inspect", "lion.optstate", "--schema", "lion.fbs")

    # The README's optimizer takes the place of the tutorial's.
    (schema,), (step,) = (blocks(ROOT / "README.md", language) for language in ("fbs", "c++"))
    Path("lion.fbs").write_text('include "optstate.fbs";\n' + schema)
    own = re.compile(r"^struct Lion .*?^};", re.MULTILINE | re.DOTALL)
    Path("main.cpp").write_text(own.sub(step + "using Lion = MyOptimizer;", files["main.cpp"]))
    build_and_resume()

    # The header follows a schema that the listed one includes.
    Path("more.fbs").write_text("table More { first: long = 1; }")
    schema = files["lion.fbs"].replace("table State {", "table State {\n  more: More (mixin);")
    Path("lion.fbs").write_text('include "more.fbs";\n' + schema)
    run("cmake", "--build", "build", "--target", "schemas")
    Path("more.fbs").write_text("table More { second: long = 2; }")
    run("cmake", "--build", "build", "--target", "schemas")
    assert "second = 2" in next(Path("build").rglob("lion.hpp")).read_text()
