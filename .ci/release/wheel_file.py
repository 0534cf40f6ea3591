"""Builds a wheel for each version of PyTorch, and joins them into one in dist/.

usage: wheel_file.py WORK_FOLDER [TORCH_VERSION...]
"""

import os
import platform
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import toolchain
from torch_files import ROOT, VERSIONS, folder_with_torch

MOST_BYTES = 40_000_000


def run_module(*command: str | Path, environment: dict[str, str] | None = None) -> None:
    subprocess.run([sys.executable, "-m", *command], env=environment, check=True)


def versions_for_this_python() -> list[str]:
    has_wheels_from = "2.9" if sys.version_info >= (3, 14) else VERSIONS[0]
    return VERSIONS[VERSIONS.index(has_wheels_from) :]


def build_one(work: Path, environment: dict[str, str], scratch: Path, version: str) -> Path:
    print(f"wheel: building for PyTorch {version}", flush=True)
    run_module(
        *("pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", ROOT),
        *("--wheel-dir", scratch / version, f"-Cbuild-dir={work}/{version}-{{cache_tag}}"),
        *(f"-Ccmake.define.{name}={value}" for name, value in toolchain.CMAKE_OPTIONS.items()),
        environment=environment
        | {"PYTHONPATH": str(folder_with_torch(work, version)), "CMAKE_BUILD_PARALLEL_LEVEL": "1"},
    )
    return next((scratch / version).iterdir())


def join(wheels: list[Path], oldest: str, scratch: Path) -> Path:
    for wheel in wheels:
        subprocess.run(["unzip", "-qo", wheel, "-d", scratch / "joined"], check=True)
    (metadata,) = (scratch / "joined").glob("*.dist-info/METADATA")
    pin = re.compile(r"^Requires-Dist: torch==.*", re.MULTILINE)
    metadata.write_text(pin.sub(f"Requires-Dist: torch>={oldest}", metadata.read_text(), count=1))
    run_module("wheel", "pack", scratch / "joined", "--dest-dir", scratch)
    return next(scratch.glob("*.whl"))


def tag_as_manylinux(wheel: Path, scratch: Path) -> Path:
    """auditwheel refuses a binary that needs more of the system than the tag allows."""
    run_module(
        *("auditwheel", "repair", "--plat", f"manylinux_2_28_{platform.machine()}", "--only-plat"),
        *("--exclude=libtorch*.so", "--exclude=libc10.so", "--zip-compression-level=9"),
        *("--wheel-dir", scratch / "tagged", wheel),
    )
    return next((scratch / "tagged").iterdir())


def main(work: Path, versions: list[str]) -> None:
    if unknown := set(versions) - set(VERSIONS):
        sys.exit(f"wheel: cmake/torch_versions.txt lacks {', '.join(sorted(unknown))}")
    versions = sorted(set(versions or versions_for_this_python()), key=VERSIONS.index)
    with (
        tempfile.TemporaryDirectory(dir=work) as folder,
        ThreadPoolExecutor(int(os.environ["CMAKE_BUILD_PARALLEL_LEVEL"])) as pool,
    ):
        scratch = Path(folder)
        wheels = list(
            pool.map(partial(build_one, work, toolchain.prepare(work), scratch), versions)
        )
        wheel = tag_as_manylinux(join(wheels, versions[0], scratch), scratch)
        if (size := wheel.stat().st_size) >= MOST_BYTES:
            sys.exit(f"wheel: it has {size} bytes, and must stay under {MOST_BYTES}")
        (ROOT / "dist").mkdir(exist_ok=True)
        print(f"wheel: {wheel.replace(ROOT / 'dist' / wheel.name)}, {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
