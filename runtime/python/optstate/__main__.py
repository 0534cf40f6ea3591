"""`python -m optstate` is the `optstate` command, with URLs. It also takes `--cmake-dir`."""

import os
import sys

from . import _core
from ._api.paths import located
from ._build_info import BUILD
from ._storage import Storage
from ._tools.history_plot import plot, require_matplotlib


def _print_cmake_folder() -> int:
    folder = BUILD.resolve() / "cmake" / "optstate"
    if not folder.is_dir():
        print("optstate: only a copy that pip installed has a CMake package", file=sys.stderr)
        return 1
    print(folder)
    return 0


def _locate(text: str) -> tuple[str, Storage | None]:
    name, storage = located(text)
    return os.fspath(name), storage


def main() -> int:
    if sys.argv[1:] == ["--cmake-dir"]:
        return _print_cmake_folder()
    return _core.main(["optstate", *sys.argv[1:]], _locate, require_matplotlib, plot)


if __name__ == "__main__":
    sys.exit(main())
