"""The parts of PyTorch's own wheels that a build needs. As a program, prints the newest's folder.

usage: torch_files.py WORK_FOLDER
"""

import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VERSIONS = (ROOT / "cmake/torch_versions.txt").read_text().split()
_NEEDED = re.compile(
    r"torch/(__init__\.py|version\.py|include/.*|share/cmake/.*"
    r"|lib/lib(torch|torch_cpu|torch_python|c10)\.so)"
)


def folder_with_torch(work: Path, version: str) -> Path:
    """Of the first patch release, whose symbols the later ones keep. Any Python's wheel serves."""
    folder = work / "torch" / version
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-cache-dir"]
            download += ["--no-deps", "--only-binary=:all:", "--python-version=3.13"]
            subprocess.run([*download, f"torch=={version}.0"], cwd=scratch, check=True)
            with zipfile.ZipFile(next(Path(scratch).iterdir())) as wheel:
                needed = [name for name in wheel.namelist() if _NEEDED.fullmatch(name)]
                wheel.extractall(Path(scratch, "kept"), needed)
            Path(scratch, "kept").rename(folder)
    return folder


if __name__ == "__main__":
    print(folder_with_torch(Path(sys.argv[1]), VERSIONS[-1]))
