"""The version, which CMake fills in, and the build that fits the installed PyTorch."""

from pathlib import Path

import torch
from _optstate_builds import build_for

VERSION = "@PROJECT_VERSION@"
BUILD = build_for(torch.__version__, Path(__file__).parent)
