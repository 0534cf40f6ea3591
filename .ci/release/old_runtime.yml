# The C++ runtime of the oldest systems that manylinux_2_28 allows.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libstdcxx-ng=8.5
