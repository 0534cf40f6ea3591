#!/usr/bin/env bash
# Builds against the PyTorch that $PYTHON imports, with only CMake and a compiler: no network, no
# conda and no CUDA toolkit. Then tests and measures on the GPU, and prints each result at once.
#
#   offline.sh pack               on another machine: gather build-offline/bundle.tar.gz
#   offline.sh [--cpu] [STEP...]  the steps build, test and measure, or those that are named
#
# With --cpu, the tests use the simulated accelerator, and a small model is measured on the CPU.
# A step is stopped after $STEP_SECONDS, which is 480. Only a failed build stops the later ones.
set -euo pipefail
script=$(realpath "${BASH_SOURCE[0]}")
root=${script%/tests/cuda/*}
work=$root/build-offline
bundle=$work/bundle
build=$work/build

pack() {
  rm -rf "$bundle" && mkdir -p "$bundle"/{bin,include/boost,lib/cmake}
  "$root/dev" run python -m pip install --quiet --no-compile --target "$bundle/python" pytest
  cd "$root/.deps"
  cp -RL include/{catch2,indicators,flatbuffers,nlohmann,CLI,fmt,xxhash.h,zlib.h,zconf.h,libdeflate.h,zstd*.h} "$bundle/include"
  cp -RL include/boost/{hana,pfr} "$bundle/include/boost"
  cp -RL lib/cmake/Catch2 "$bundle/lib/cmake"
  cp -L bin/flatc "$bundle/bin"
  # The C++ runtime too, since these libraries need one at least as new as they were built with.
  cp -P lib/lib{Catch2,Catch2Main,flatbuffers,z,deflate,zstd,stdc++,gcc_s}.so* "$bundle/lib"
  find "$bundle/lib" -type f -name '*.so.*' -exec strip --strip-debug {} +
  tar -czf "$bundle.tar.gz" -C "$work" bundle && rm -r "$bundle"
  cd "$root"
  local bytes
  bytes=$(git ls-files -z --cached --others --exclude-standard | xargs -0 cat "$bundle.tar.gz" | wc -c)
  echo "The checkout and build-offline/bundle.tar.gz come to $((bytes >> 20)) MiB. The limit is 48."
  ((bytes < 48 << 20))
}

step_build() {
  tar -xzf "$bundle.tar.gz" -C "$work"
  local generator=()
  ! type -P ninja >/dev/null || generator=(-G Ninja)
  # The C++ runtime comes first: PyTorch 2.11's wheel exports a std::filesystem::remove_all that crashes.
  cmake -S "$root" -B "$build" "${generator[@]}" --log-level=ERROR -DOPTSTATE_DEVELOPER=ON -DOPTSTATE_FETCH=OFF \
    -DOPTSTATE_TORCH_FROM_PYTHON=ON -DPython3_EXECUTABLE="$python" -DCMAKE_PREFIX_PATH="$bundle" \
    -DCMAKE_UNITY_BUILD=ON -DCMAKE_CXX_FLAGS=-w \
    -DCMAKE_EXE_LINKER_FLAGS="-L$bundle/lib -Wl,--no-as-needed -lstdc++"
  # Every tenth line of progress, and whatever else is printed.
  cmake --build "$build" -j "$(nproc)" --target device_tests optstate_python |
    while IFS= read -r line; do [[ $line == \[* ]] && ((++lines % 10)) || echo "$line"; done
}

# Each file has a process of its own, since a fault on a GPU spoils all later calls.
step_test() {
  local status=0 file
  "$build/bin/device_tests" --min-duration 1 ${OPTSTATE_DEVICE:+'~[counted]'} || status=1
  cd "$root/tests"
  for file in device/test_accelerator*.py; do
    "$python" -m pytest --no-header -p no:cacheprovider --tb=short --disable-warnings -o faulthandler_timeout=120 \
      "$file" || status=1
  done
  return $status
}

step_measure() { "$python" "$root/tests/cuda/measure.py" "${OPTSTATE_DEVICE:-cpu}" "$build"; }

[[ ${1:-} != pack ]] || { pack; exit; }
python=$(type -P "${PYTHON:-python3}")
lines=0
[[ ${1:-} != --only ]] || { "step_$2"; exit; }

export OPTSTATE_DEVICE=cuda
[[ ${1:-} != --cpu ]] || { unset OPTSTATE_DEVICE && shift; }
(($#)) || set -- build test measure
for step; do
  [[ $step =~ ^(build|test|measure)$ ]] || { sed -n '2,/^set/s/^# \?//p' "$script" >&2 && exit 2; }
done
[[ -f $bundle.tar.gz ]] || { echo "offline.sh: $bundle.tar.gz is missing; 'offline.sh pack' makes it" >&2 && exit 2; }
"$python" -c '
import os, sys, torch
print("Python", sys.version.split()[0], "with PyTorch", torch.__version__, "on", os.cpu_count(), "CPUs")
if "OPTSTATE_DEVICE" in os.environ:
    torch.cuda.is_available() or sys.exit("offline.sh: this PyTorch finds no GPU; try --cpu")
    print(torch.cuda.get_device_name())'

export LD_LIBRARY_PATH=$bundle/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export PYTHONPATH=$build/python:$bundle/python${PYTHONPATH:+:$PYTHONPATH} OPTSTATE_BUILD=$build
export PYTHONUNBUFFERED=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
failures=0 summary=
for step; do
  echo "== $step"
  start=$SECONDS result=passed
  timeout --kill-after 10 "${STEP_SECONDS:-480}" "$script" --only "$step" || result="FAILED with status $?"
  summary+="== $step $result in $((SECONDS - start)) s"$'\n'
  [[ $result == passed ]] || failures=1
  [[ $step != build || $result == passed ]] || break
done
printf %s "$summary"
exit $failures
