"""Runs clang-format, ruff, mypy, import-linter and clang-tidy. With --fix, only formats.

usage: lint.py BUILD_DIRECTORY [--fix | TIDY_UNIT...]
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = [".ci", "cmake", "codegen", "examples", "include", "runtime", "tests"]


def files(*suffixes: str) -> list[Path]:
    found = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))
    return sorted(path for path in found if path.suffix in suffixes)


def passes(*command: str | Path) -> bool:
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def tidy_commands(build: Path) -> dict[str, list[str | Path]]:
    """One unity file for each target, since parsing libtorch's headers is most of the cost."""
    sources: dict[str, list[str]] = {}
    flags: dict[str, list[str]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        if source.parent.name == "Unity":
            found = re.findall(r'#include "(.*)"', source.read_text())
        else:
            found = [str(source)]
        if own := [path for path in found if not Path(path).is_relative_to(build)]:
            target = entry["command"].rpartition(" -o ")[2].split("CMakeFiles/")[1].split(".dir")[0]
            words = shlex.split(entry["command"])
            sources.setdefault(target, []).extend(own)
            used = [w for w in words if w.startswith(("-I", "-D", "-std"))]
            used += [f"-isystem{words[i + 1]}" for i, w in enumerate(words) if w == "-isystem"]
            flags[target] = list(dict.fromkeys(flags.get(target, []) + used))
    commands: dict[str, list[str | Path]] = {}
    for target in sorted(sources, key=lambda name: -len(sources[name])):
        unity = build / "lint" / f"{target}.cpp"
        unity.parent.mkdir(exist_ok=True)
        unity.write_text("".join(f'#include "{source}"\n' for source in sources[target]))
        ours = f"--header-filter=^{ROOT}/({'|'.join(FOLDERS)})/"
        config = f"--config-file={ROOT}/.clang-tidy"
        commands[target] = ["clang-tidy", "--quiet", config, ours, unity, "--", *flags[target]]
    return commands


def layers_command(build: Path) -> list[str | Path]:
    """On a copy with an empty `_core`, whose import would else count as the whole package's."""
    package = build / "lint/python/optstate"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(ROOT / "runtime/python/optstate", package)
    (package / "_core.py").touch()
    return ["env", "--chdir", package.parent, "lint-imports", "--no-cache", ROOT / "pyproject.toml"]


def main(build: Path, options: list[str]) -> bool:
    cpp, python = files(".cpp", ".hpp"), files(".py", ".pyi")
    if options == ["--fix"]:
        results = [passes("clang-format", "-i", *cpp), passes("ruff", "format", *python)]
        return all(results) and passes("ruff", "check", "--fix", *python)
    typed = [path for path in python if not path.is_relative_to(ROOT / "tests")]
    commands = [
        command for unit, command in tidy_commands(build).items() if unit in options or not options
    ]
    commands += [
        ["clang-format", "--dry-run", "--Werror", *cpp],
        ["ruff", "format", "--check", *python],
        ["ruff", "check", *python],
        ["mypy", "--strict", *typed],
        layers_command(build),
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda command: passes(*command), commands))
    print(f"lint: {results.count(False)} of {len(results)} checks found problems")
    return all(results)


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1]), sys.argv[2:]) else 1)
