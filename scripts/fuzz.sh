#!/usr/bin/env bash
# fuzz.sh BUILD_FOLDER SECONDS [PARSER ...]
# Fuzzes each parser for that long, one on each core. The logs and finds go to BUILD_FOLDER/fuzz.
set -euo pipefail
seeds=$(cd "$(dirname "$0")/.." && pwd)/tests/fuzz/inputs
build=$1
seconds=$2
shift 2

fuzz() {
  local out=$build/fuzz/$1 work status=0
  mkdir -p "$out/corpus"
  # In memory, since some parsers' callers sync files to the disk.
  work=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d)
  MESHTRAIN_FUZZ_PARSER=$1 MESHTRAIN_FUZZ_FOLDER=$work OMP_NUM_THREADS=1 \
    "$build/tests/meshtrain_fuzzer" -max_total_time="$seconds" -timeout=10 -malloc_limit_mb=256 \
    -artifact_prefix="$out/" "$out/corpus" "$seeds/$1" >"$out/log" 2>&1 || status=1
  rm -rf "$work"
  echo "$1: $(grep -aE '^Done|Test unit written' "$out/log" || echo "see $out/log")"
  return $status
}

export -f fuzz
export seeds build seconds
if [ $# -gt 0 ]; then printf '%s\n' "$@"; else ls "$seeds"; fi |
  xargs --max-procs="$(nproc)" --max-args=1 bash -c 'fuzz "$1"' fuzz
