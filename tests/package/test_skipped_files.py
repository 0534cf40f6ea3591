"""A file that tested nothing does not show as passed."""

import json
import os
import sys
from pathlib import Path

import pytest
from conftest import BUILD, ROOT, SKIPPED, run

PASSES = "def test_passes(): pass\n"
SKIPS = "def test_skips(): pytest.skip()\n"


@pytest.mark.parametrize(
    ("files", "status"),
    [
        ([PASSES + SKIPS], 0),
        ([SKIPS], SKIPPED),
        (["pytest.importorskip('absent')\n" + PASSES], SKIPPED),
        ([PASSES, SKIPS], SKIPPED),
        (["def test_fails(): assert False\n", SKIPS], 1),
    ],
)
def test_pytest_s_status_tells_of_a_file_that_was_wholly_skipped(files, status):
    for number, text in enumerate(files):
        Path(f"test_{number}.py").write_text(f"import pytest\n{text}")
    with_our_hooks = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    run(sys.executable, "-m", "pytest", "-p", "conftest", status=status, env=with_our_hooks)


def test_ctest_reports_that_status_as_skipped():
    Path("CTestTestfile.cmake").write_text(f'subdirs("{BUILD / "tests"}")')
    listed = json.loads(run("ctest", "--show-only=json-v1", "--label-regex", "python"))["tests"]
    assert listed
    for test in listed:
        assert {"name": "SKIP_RETURN_CODE", "value": SKIPPED} in test["properties"]
