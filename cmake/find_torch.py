"""Finds the PyTorch that optstate will run with. As a program, it prints that package's folder.

As a module, it gives a build from source its version and its pin on that PyTorch.
"""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

_LOCATE = "from importlib.util import find_spec as f; s = f('torch'); print(s and s.origin or '')"
# pip hides the target environment from a build with these.
_ISOLATION = ("PYTHONPATH", "PYTHONNOUSERSITE")


def torch_folder() -> "Path | None":
    """Without importing it, which would need its dependencies to be visible too."""
    unhidden = {name: value for name, value in os.environ.items() if name not in _ISOLATION}
    for environment in (dict(os.environ), unhidden):
        origin = subprocess.check_output([sys.executable, "-c", _LOCATE], env=environment).strip()
        if origin:
            return Path(os.fsdecode(origin)).parent
    return None


def get_requires_for_dynamic_metadata(settings: Mapping[str, object]) -> list[str]:
    oldest = Path(__file__).with_name("torch_versions.txt").read_text().split()[0]
    return [] if torch_folder() else [f"torch>={oldest}"]


def dynamic_metadata(
    settings: Mapping[str, object], project: Mapping[str, object]
) -> dict[str, object]:
    folder = torch_folder()
    if folder is None:
        sys.exit("optstate: install PyTorch first, or leave out --no-build-isolation")
    (minor,) = re.findall(r"__version__ = .(\d+\.\d+)", (folder / "version.py").read_text())
    (version,) = re.findall(r"optstate VERSION ([\d.]+)", Path("CMakeLists.txt").read_text())
    return {"version": version, "dependencies": [f"torch=={minor}.*", "tqdm>=4.60"]}


def dynamic_wheel(settings: Mapping[str, object]) -> dict[str, bool]:
    return {"dependencies": True}


if __name__ == "__main__":
    print(torch_folder() or "")
