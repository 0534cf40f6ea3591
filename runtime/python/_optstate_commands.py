"""The two commands of a wheel. This lies outside the package, whose import would load torch."""

import importlib.util
import os
import runpy
import sys
from pathlib import Path
from typing import NoReturn

from _optstate_builds import build_for

_PACKAGE = Path(__file__).parent / "optstate"


def _needs_python(argument: str) -> bool:
    """Only the module reaches a store, draws a picture, or knows where its CMake package is."""
    return "://" in argument or argument.partition("=")[0] in ("--plot", "--cmake-dir")


def optstate() -> NoReturn:
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        sys.exit("optstate: it needs PyTorch; run `pip install torch`")
    folder = Path(torch.origin).parent
    try:
        build = build_for(runpy.run_path(str(folder / "version.py"))["__version__"], _PACKAGE)
    except ImportError as error:
        sys.exit(f"optstate: {error}")
    if any(map(_needs_python, sys.argv[1:])):
        from optstate.__main__ import main

        sys.exit(main())
    folders = [str(folder / "lib"), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    os.execv(build / "optstate", ["optstate", *sys.argv[1:]])


def optstatec() -> NoReturn:
    os.execv(_PACKAGE / "bin/optstatec", ["optstatec", *sys.argv[1:]])
