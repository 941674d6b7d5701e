#!/usr/bin/env bash
# Installs what the build needs, and prints the shell variables that select it.
# MESHTRAIN_DEPS=conda or MESHTRAIN_DEPS=system picks the route; by default conda's, if present.
# MESHTRAIN_DEPS=installed installs nothing: it takes Python's torch, and CMAKE_PREFIX_PATH.
# CLANG=1 makes conda's route compile with Clang, which libFuzzer needs.
# WHEEL=1 leaves PyTorch to python/build_backend.py, and takes conda's route even without conda.
set -euo pipefail
. "$(dirname "$0")/environments.sh"

debian_packages=(g++ cmake ninja-build ccache pkg-config python3-venv libcli11-dev libdnnl-dev
  libgtest-dev libgmock-dev libhdf5-dev libhwy-dev libpcre2-dev libsentencepiece-dev
  libsimdjson-dev libspdlog-dev libtomlplusplus-dev libutf8proc-dev libxxhash-dev libzstd-dev
  libcurl4-openssl-dev nlohmann-json3-dev zlib1g-dev)

# On the headers and the C++ library of the GCC in the environment $1, as its packages were built.
use_clang_beside() {
  local gcc=$1/bin/x86_64-conda-linux-gnu-gcc tools flags
  tools=$(lint_environment)/bin
  flags="--no-default-config --target=$("$gcc" -dumpmachine) --sysroot=$("$gcc" -print-sysroot)"
  flags+=" --gcc-install-dir=$(dirname "$("$gcc" -print-libgcc-file-name)")"
  printf 'export CC=%q CXX=%q\n' "$tools/clang-22" "$tools/clang++-22"
  printf 'export CFLAGS=%q CXXFLAGS=%q LDFLAGS=%q\n' "$flags" "$flags" "-Wl,-rpath,$1/lib"
  printf 'export ASAN_SYMBOLIZER_PATH=%q\n' "$tools/llvm-symbolizer"
}

can_use_conda() { [ "${WHEEL:-0}" = 1 ] || find_conda >/dev/null; }

use_conda() {
  can_use_conda || fail "MESHTRAIN_DEPS=conda needs micromamba, mamba or conda on the PATH"
  local prefix
  if [ "${WHEEL:-0}" = 1 ]; then
    prefix=$(wheel_environment)
  elif [ "${CUDA:-0}" = 1 ]; then
    prefix=$(cuda_environment)
  else
    prefix=$(conda_environment build "$root/cmake/conda-packages.txt")
  fi
  if [ "${CUDA:-0}" = 1 ]; then
    printf 'export CUDACXX=%q CUDAHOSTCXX=%q\n' "$prefix/bin/nvcc" "$prefix/bin/x86_64-conda-linux-gnu-g++"
  fi
  printf 'export PATH=%q:"$PATH"\n' "$prefix/bin"
  if [ "${CLANG:-0}" = 1 ]; then
    use_clang_beside "$prefix"
  else
    printf 'export CC=%q\n' "$prefix/bin/x86_64-conda-linux-gnu-gcc"
    printf 'export CXX=%q\n' "$prefix/bin/x86_64-conda-linux-gnu-g++"
  fi
  printf 'export CMAKE_PREFIX_PATH=%q\n' "$prefix"
  # Only here is the compiler ours to choose. Another's false alarm must not stop a user's build.
  echo 'export MESHTRAIN_WARNINGS_AS_ERRORS=ON'
}

install_system_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu, so install your system's equivalents of:" \
      "${debian_packages[*]}"
    return
  fi
  local package missing=() as_root=()
  for package in "${debian_packages[@]}"; do
    dpkg-query --show --showformat='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
      missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  if [ "$(id -u)" -ne 0 ]; then
    sudo -n true 2>/dev/null ||
      fail "packages are missing. Run: sudo apt-get install ${missing[*]}" \
        "(or put micromamba on the PATH, which needs no root)"
    as_root=(sudo -n)
  fi
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

locate_torch() {
  "$1" -W ignore -c 'import torch, sys
sys.exit(1) if torch.__version__ < (2, 10) else print(torch.utils.cmake_prefix_path)' 2>/dev/null
}

use_torch_of() {
  [ "${WHEEL:-0}" = 0 ] || return 0
  local torch
  torch=$(locate_torch "$1") || fail "$1 has no torch 2.10 or later"
  printf 'export CMAKE_PREFIX_PATH=%q"${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}"\n' "$torch"
}

use_system() {
  install_system_packages >&2
  local python=python3
  if [ "${WHEEL:-0}" = 0 ] && ! locate_torch "$python" >/dev/null; then
    python=$(python_environment wheel "$root/cmake/wheel-requirements.txt")/bin/python
  fi
  use_torch_of "$python"
}

case ${MESHTRAIN_DEPS:-auto} in
  auto) if can_use_conda; then use_conda; else use_system; fi ;;
  conda) use_conda ;;
  system) use_system ;;
  installed) use_torch_of python3 ;;
  *) fail "MESHTRAIN_DEPS is '$MESHTRAIN_DEPS'; it must be auto, conda, system or installed" ;;
esac
echo "# CUDA=${CUDA:-0}"
printf 'export CCACHE_DIR=${CCACHE_DIR:-%q}\n' "$cache/ccache"
