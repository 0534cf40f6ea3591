"""Follows a page of the manual word for word, in the current folder."""

import os
import sys
from pathlib import Path

from conftest import run
from docs.extract import all_blocks, blocks

LOOPBACK = {"PET_LOCAL_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
FIND_PIP_PACKAGE = '-Doptstate_DIR="$(python -m optstate --cmake-dir)"'


def assert_prints_what_the_page_shows(page, printed):
    for shown in blocks(page, "output"):
        for line in shown.splitlines():
            assert line in printed.splitlines(), printed


def follow(page, programs, find_package=FIND_PIP_PACKAGE, path=None):
    """Writes the page's files and runs its commands, which it takes from the folder `programs`.

    `find_package` tells CMake where optstate is, if pip did not install it. `path` has the only
    other folders with programs.
    """
    path = map(str, [programs, *(path or [Path(sys.executable).parent, os.environ["PATH"]])])
    environment = {**os.environ, **LOOPBACK, "PATH": os.pathsep.join(path)}
    printed = ""
    for block in all_blocks(page):
        if block.file:
            Path(block.file).write_text(block.text)
        elif block.language == "sh":
            script = block.text.replace(FIND_PIP_PACKAGE, find_package)
            printed += run("bash", "-e", "-c", script, env=environment, timeout=900)
    assert_prints_what_the_page_shows(page, printed)
