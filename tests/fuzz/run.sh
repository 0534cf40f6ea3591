#!/usr/bin/env bash
# Fuzzes each parser, as many at a time as there are cores. Corpora, logs and findings stay in
# BUILD/fuzz; replay a finding with OPTSTATE_PARSER=NAME BUILD/bin/fuzzer FILE.
#
# usage: run.sh BUILD [SECONDS [PARSER...]]
set -euo pipefail

export build=$1 seconds=${2:-600}
parsers=("${@:3}")
((${#parsers[@]})) || parsers=(manifest compressed chunk pickle zip safetensors dcp index shards schema expression)

fuzz() {
  local work=$build/fuzz/$1 status=0
  mkdir -p "$work/corpus"
  OPTSTATE_PARSER=$1 "$build/bin/fuzzer" -max_total_time="$seconds" -max_len=16384 -timeout=10 \
    -malloc_limit_mb=256 -rss_limit_mb=2048 -artifact_prefix="$work/" "$work/corpus" \
    2>"$work/log" || status=$?
  echo "$1: $(grep -E '^Done|^SUMMARY' "$work/log" | tail -n 1)"
  return $((status != 0))
}
export -f fuzz

# Each input is a file, which a disk would slow down.
[[ -w /dev/shm ]] && export TMPDIR=/dev/shm
printf '%s\n' "${parsers[@]}" | xargs -P "$(nproc)" -I{} bash -c 'fuzz {}'
