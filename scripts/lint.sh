#!/usr/bin/env bash
# Checks the formatting, then runs the linters. With --fix it only reformats.
set -euo pipefail
. "$(dirname "$0")/environments.sh"
cd "$root"

find_conda >/dev/null || fail "the linters come from conda-forge: put micromamba, mamba or conda on the PATH"
PATH=$(lint_environment)/bin:$PATH

mapfile -t sources < <(find . \( -name '.?*' -o -name build -o -name outputs \) -prune -o \
  \( -name '*.h' -o -name '*.cpp' -o -name '*.cu' \) -print)
if [ "${1:-}" = --fix ]; then
  clang-format -i "${sources[@]}"
  ruff format .
  exit
fi
clang-format --dry-run --Werror "${sources[@]}"
ruff format --check .
ruff check .
mypy bench scripts
mypy python
python scripts/tidy.py build "$cache/tidy"
