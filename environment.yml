# The development environment that ./dev creates in .deps/.
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Build
  - gxx=15.3
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  # Libraries
  - libtorch=2.14.1=cpu*
  - flatbuffers=25.12.19
  - libboost-devel=1.91
  - xxhash=0.8.3
  - cli11=2.7
  - fmt=12.1
  - nlohmann_json=3.12
  - libdeflate=1.25
  - zlib=1.3
  - zstd=1.5
  - indicators=2.3
  # The Python package
  - pybind11=3.0
  - pip=26.2
  - tqdm=4.70
  - scikit-build-core=1.1
  # Tests and benchmarks
  - catch2=3.16
  - python=3.13
  - pytorch-cpu=2.14.1
  - numpy=2.5
  - safetensors=0.7
  - pytest=9.1
  - matplotlib-base=3.11
  - s3fs=2026.9
  - seaweedfs=4.18
  - minio-server=2025.01
  # Linters, sanitizers and fuzzers
  - clang-tools=22.1
  - clangxx=22.1
  - compiler-rt=22.1
  - ruff=0.16
  - mypy=1.20
