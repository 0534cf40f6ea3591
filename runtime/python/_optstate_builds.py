"""Picks the build that fits a PyTorch. It lies outside the package, whose import loads torch."""

import importlib.util
from pathlib import Path


def folder_of(package: str) -> Path:
    """Without importing it."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ImportError(f"{package} is not installed; run `pip install {package}`")
    return Path(spec.origin).parent


def build_for(torch_version: str, package: Path) -> Path:
    """The folder with the extension module, the C++ library and the `optstate` program."""
    builds = {path.name.removeprefix("torch"): path for path in package.glob("lib/torch*")}
    if build := builds.get(".".join(torch_version.split(".")[:2])):
        return build
    versions = sorted(builds, key=lambda version: tuple(map(int, version.split("."))))
    raise ImportError(
        f"PyTorch {torch_version} is installed, but this copy of optstate was built for PyTorch "
        f"{', '.join(versions)}. To build it for yours, run this in optstate's source folder:\n"
        "  pip install --force-reinstall --no-deps --no-cache-dir ."
    )
