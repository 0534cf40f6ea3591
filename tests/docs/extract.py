"""Finds the manual's code. As a program, writes each C++ block as a function of one source file.

usage: extract.py OUTPUT
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# The tutorial is a whole project, which tests/package builds.
PAGES = [ROOT / "README.md", *sorted(p for p in ROOT.glob("docs/*.md") if p.stem != "tutorial")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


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
