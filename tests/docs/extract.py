"""Finds the manual's code. As a program, writes each C++ block as a function of one source file.

usage: extract.py OUTPUT

The tests treat each block by its label:
- any, after a line such as "`train.py`:": it is written to that file, and the page's `sh` blocks
  run in order. tests/package does this for the pages that build C++.
- sh, on other pages: the lines that start with `optstate` run.
- python: a page's blocks run as one program. py: only the syntax is checked.
- output: the page's code must print these lines.
- cpp: it is compiled as a function's body, with context.hpp.
- c++: tests/package builds it in place of the tutorial's optimizer.
- fbs: optstatec compiles it.
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*/*.md"))]
FENCED = re.compile(r"^(?:`(\S+)`:\n\n)?```([\w+]*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    file: str  # Empty unless the page tells the reader to put the block in a file.
    language: str
    text: str


def all_blocks(page):
    return [Block(*found) for found in FENCED.findall(page.read_text())]


def files(page):
    return {block.file: block.text for block in all_blocks(page) if block.file}


def blocks(page, language):
    """Those that are no file of their own."""
    return [b.text for b in all_blocks(page) if b.language == language and not b.file]


def cpp_source():
    includes, functions = ['#include "docs/context.hpp"'], []
    for page in PAGES:
        for number, block in enumerate(blocks(page, "cpp")):
            lines = block.splitlines()
            includes += [line for line in lines if line.startswith("#include")]
            body = "\n".join(line for line in lines if not line.startswith("#include"))
            name = f"{page.stem.replace('-', '_')}_{number}"
            functions.append(f"void {name}() {{\n{body}\n}}")
    return "\n".join([*includes, "namespace docs {", *functions, "}\n"])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(cpp_source())
