"""CMake fills these in."""

VERSION = "@PROJECT_VERSION@"
TORCH_VERSION = "@Torch_VERSION@"
