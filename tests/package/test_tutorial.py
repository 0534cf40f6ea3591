"""Builds the tutorial's own text outside the checkout, against an install that was moved."""

import re
from pathlib import Path

from conftest import BUILD, ROOT, run


def test_the_tutorial_builds_and_resumes(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", "installed")
    Path("installed").rename("moved here")
    page = (ROOT / "docs/tutorial.md").read_text()
    files = dict(re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    assert files.keys() == {"lion.fbs", "main.cpp", "CMakeLists.txt"}
    assert len(files["lion.fbs"].splitlines()) <= 25
    for name, text in files.items():
        Path(name).write_text(text)
    run("cmake", "-S", ".", "-B", "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'moved here'}")
    run("cmake", "--build", "build")
    assert run("build/trainer").endswith("exact resume\n")
    assert "lion, 1 group" in run("moved here/bin/optstate", "inspect", "lion.optstate")

    # The header follows a schema that the listed one includes.
    Path("more.fbs").write_text("table More { first: long = 1; }")
    schema = files["lion.fbs"].replace("table State {", "table State {\n  more: More (mixin);")
    Path("lion.fbs").write_text('include "more.fbs";\n' + schema)
    run("cmake", "--build", "build", "--target", "schemas")
    Path("more.fbs").write_text("table More { second: long = 2; }")
    run("cmake", "--build", "build", "--target", "schemas")
    assert "second = 2" in next(Path("build").rglob("lion.hpp")).read_text()
