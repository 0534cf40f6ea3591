"""The manual's C++ projects, from their pages' own text, in the current folder."""

from pathlib import Path

from conftest import ROOT, run
from docs.extract import files
from docs.reader import follow


def follow_the_quick_start_into_python(programs, *find_package):
    for page in ("getting-started/quickstart-cpp.md", "tasks/python-and-cpp.md"):
        follow(ROOT / "docs" / page, programs, *find_package)
    # The pages' own comparisons would pass if no step changed the weights.
    said = run(programs / "optstate", "diff", "python-10.optstate", "cpp-20.optstate", status=1)
    assert "weight" in said


def write_tutorial():
    project = files(ROOT / "docs/getting-started/tutorial.md")
    assert project.keys() == {"train.py", "lion.fbs", "main.cpp", "CMakeLists.txt"}
    for name, text in project.items():
        Path(name).write_text(text)
    return project


def build_and_resume(*options):
    run("cmake", "-S", ".", "-B", "build", *options)
    run("cmake", "--build", "build")
    run("build/trainer", "unbroken.optstate", 20)
    run("build/trainer", "lion.optstate", 10)
    run("build/trainer", "resumed.optstate", 10, "lion.optstate")
    assert Path("resumed.optstate").read_bytes() == Path("unbroken.optstate").read_bytes()
    assert Path("resumed.optstate").read_bytes() != Path("lion.optstate").read_bytes()
