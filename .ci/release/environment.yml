# What a release is built with. PyTorch's own wheels need glibc 2.28 too.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - sysroot_linux-64=2.28
  # A later GCC's <iostream> needs a part of its runtime that a process must have only once.
  - gxx=12.4
  - binutils
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  # A later static FlatBuffers needs a later GCC.
  - flatbuffers=24.3.25
  - libboost-headers=1.88
  - xxhash=0.8.3
  - cli11=2.7
  - fmt=12.1
  - nlohmann_json=3.12
  - libdeflate=1.25
  - zlib=1.3
  - zstd-static=1.5
  - indicators=2.3
  - python=3.13
  - pip=26.2
  - scikit-build-core=1.1
  - python-build=1.6
  - wheel
  - auditwheel=6.6
  - patchelf
  - unzip
  - uv=0.12
