#!/usr/bin/env bash
# Builds and runs the CUDA tests and benchmark against the PyTorch wheel that $PYTHON imports,
# with only CMake and a compiler: no network, no conda and no CUDA toolkit.
#
#   offline.sh pack     gather the other dependencies from .deps/ into build-offline/bundle
#   offline.sh [test]   build, then run the CUDA tests
#   offline.sh bench    build, then run the benchmark on the GPU
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
work=$root/build-offline
bundle=$work/bundle
python=${PYTHON:-python3}

if [[ ${1:-} == pack ]]; then
  "$root/dev" build generated_headers
  rm -rf "$bundle" && mkdir -p "$bundle"/{include/boost,lib}
  cd "$root/.deps"
  cp -RL include/{catch2,flatbuffers,nlohmann,xxhash.h,zlib.h,zconf.h,libdeflate.h} "$bundle/include"
  cp -RL include/boost/{hana,pfr} "$bundle/include/boost"
  # The C++ runtime too, since this Catch2 needs one at least as new as it was built with.
  cp -P lib/lib{Catch2,Catch2Main,z,deflate,stdc++,gcc_s}.so* "$bundle/lib"
  # Generated here, so that the generator and its dependencies need not travel.
  cp -R "$root/build/generated/." "$bundle/include"
  exit
fi

torch=$("$python" -c 'import os, torch; print(os.path.dirname(torch.__file__))')
cmake -S "$root/tests/cuda" -B "$work/build" -DTORCH="$torch" -DBUNDLE="$bundle"
cmake --build "$work/build" -j "$(nproc)"
if [[ ${1:-} == bench ]]; then
  "$python" "$root/tests/bench/run.py" --bin "$work/build" --device cuda --workloads gpt2 --rounds 3
else
  "$work/build/cuda_tests"
fi
