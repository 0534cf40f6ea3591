"""The two commands of a wheel. This lies outside the package, whose import would load torch."""

import os
import runpy
import sys
from typing import NoReturn

from _optstate_builds import build_for, folder_of


def _needs_python(argument: str) -> bool:
    """Only the module reaches a store, draws a picture, or knows where its CMake package is."""
    return "://" in argument or argument.partition("=")[0] in ("--plot", "--cmake-dir")


def optstate() -> NoReturn:
    try:
        torch = folder_of("torch")
        version = runpy.run_path(str(torch / "version.py"))["__version__"]
        build = build_for(version, folder_of("optstate"))
    except ImportError as error:
        sys.exit(f"optstate: {error}")
    if any(map(_needs_python, sys.argv[1:])):
        from optstate.__main__ import main

        sys.exit(main())
    libraries = (torch / "lib/libtorch.so").resolve().parent  # conda only links to them there.
    folders = [str(libraries), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    os.execv(build / "optstate", ["optstate", *sys.argv[1:]])


def optstatec() -> NoReturn:
    os.execv(folder_of("optstate") / "bin/optstatec", ["optstatec", *sys.argv[1:]])
