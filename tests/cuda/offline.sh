#!/usr/bin/env bash
# Builds against the PyTorch that $PYTHON imports, with only CMake and a compiler: no network, no
# conda and no CUDA toolkit. Then runs the device tests and the benchmark on the GPU.
#
#   offline.sh pack    on another machine: gather the dependencies into build-offline/bundle
#   offline.sh         build, test and measure
#   offline.sh test    only build and test; with no GPU, on the simulated accelerator
#   offline.sh bench   only build and measure
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
bundle=$root/build-offline/bundle
build=$root/build-offline/build
python=$(type -P "${PYTHON:-python3}")

if [[ ${1:-} == pack ]]; then
  rm -rf "$bundle" && mkdir -p "$bundle"/{bin,include/boost,lib/cmake}
  "$root/dev" run python -m pip install --quiet --no-compile --target "$bundle/python" pytest
  cd "$root/.deps"
  cp -RL include/{catch2,flatbuffers,nlohmann,CLI,fmt,xxhash.h,zlib.h,zconf.h,zstd.h,zstd_errors.h,libdeflate.h} "$bundle/include"
  cp -RL include/boost/{hana,pfr} "$bundle/include/boost"
  cp -RL lib/cmake/Catch2 "$bundle/lib/cmake"
  cp -L bin/flatc "$bundle/bin"
  # The C++ runtime too, since these libraries need one at least as new as they were built with.
  cp -P lib/lib{Catch2,Catch2Main,flatbuffers,z,zstd,deflate,stdc++,gcc_s}.so* "$bundle/lib"
  exit
fi

export LD_LIBRARY_PATH=$bundle/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export PYTHONPATH=$build/python:$bundle/python OPTSTATE_BUILD=$build
# The C++ runtime comes first: PyTorch 2.11's wheel exports a std::filesystem::remove_all that crashes.
cmake -S "$root" -B "$build" --log-level=ERROR -DOPTSTATE_DEVELOPER=ON -DOPTSTATE_FETCH=OFF \
  -DOPTSTATE_TORCH_FROM_PYTHON=ON -DPython3_EXECUTABLE="$python" -DCMAKE_PREFIX_PATH="$bundle" \
  -DCMAKE_UNITY_BUILD=ON -DCMAKE_CXX_FLAGS=-w \
  -DCMAKE_EXE_LINKER_FLAGS="-L$bundle/lib -Wl,--no-as-needed -lstdc++"
cmake --build "$build" -j "$(nproc)" --target device_tests optstate_python bench_contender bench_limit

if "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  export OPTSTATE_DEVICE=cuda
elif [[ ${1:-} != test ]]; then
  echo "offline.sh: this PyTorch finds no GPU" >&2 && exit 1
fi
status=0
if [[ ${1:-} != bench ]]; then
  "$build/bin/device_tests" ${OPTSTATE_DEVICE:+'~[counted]'} || status=1
  (cd "$root/tests" && "$python" -m pytest -q -p no:cacheprovider device/test_accelerator.py) || status=1
fi
if [[ ${1:-} != test ]]; then
  "$python" "$root/tests/bench/run.py" --bin "$build/bin" --device cuda --workloads gpt2 --rounds 3 \
    --only 'gpt2 (save|load warm|save_async stall): (?!libtorch|DCP)'
fi
exit $status
