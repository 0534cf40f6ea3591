"""Builds the CPack archive for one version of libtorch, into dist/.

usage: archive.py WORK_FOLDER [TORCH_VERSION]
"""

import subprocess
import sys
from pathlib import Path

import toolchain
from torch_files import ROOT, VERSIONS, folder_with_torch


def main(work: Path, version: str = VERSIONS[-1]) -> None:
    build = work / f"{version}-archive"
    options = toolchain.CMAKE_OPTIONS | {
        "OPTSTATE_TORCH_ROOT": str(folder_with_torch(work, version) / "torch"),
        "CMAKE_INSTALL_LIBDIR": "lib",
        "CPACK_STRIP_FILES": "ON",
    }
    environment = toolchain.prepare(work)
    configure = ["cmake", f"-S{ROOT}", f"-B{build}", *(f"-D{k}={v}" for k, v in options.items())]
    subprocess.run(configure, env=environment, check=True)
    subprocess.run(["cmake", "--build", build, "--target", "package"], env=environment, check=True)
    (ROOT / "dist").mkdir(exist_ok=True)
    for archive in build.glob("optstate-*.tar.gz"):
        print(f"archive: {archive.replace(ROOT / 'dist' / archive.name)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
