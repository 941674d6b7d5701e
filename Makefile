# A thin front for the CMake presets. scripts/setup.sh installs the dependencies.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DELETE_ON_ERROR:

PREFIX ?= /usr/local
# A compiler may take 2 GB.
JOBS ?= $(shell awk -v cores=$$(nproc) '/MemTotal/ { n = int($$2 / 2e6); print n < 1 ? 1 : n < cores ? n : cores }' /proc/meminfo)
# A file name reaches the demo as it was typed, dollar signs and all.
override DATA := $(value DATA)
export DATA
ACTIVATE := . build/activate &&
# torch, torchtitan and transformers, for comparisons only.
PEER_PYTHON = . scripts/environments.sh && "$$(python_environment peer "$$PWD/bench/requirements.txt")/bin/python"

.PHONY: all demo test test-interop lint format bench install clean configure

all: configure
	@$(ACTIVATE) cmake --build --preset default --parallel $(JOBS)

# CMake cannot change compilers in place, so another environment starts the build afresh.
configure:
	@mkdir -p build
	@scripts/setup.sh > build/activate.new
	@cmp -s build/activate.new build/activate || rm -rf build/CMakeCache.txt build/build.ninja
	@mv build/activate.new build/activate
	@[ -e build/build.ninja ] || { $(ACTIVATE) cmake --preset default; }

demo: all
	@scripts/demo.sh "$$DATA"

test: configure
	@$(ACTIVATE) cmake --build --preset all --parallel $(JOBS)
	@$(ACTIVATE) ctest --preset default

test-interop: all
	@$(PEER_PYTHON) -m pytest -p no:cacheprovider -rs tests/interop

lint: configure
	@scripts/lint.sh

format:
	@scripts/lint.sh --fix

bench: all
	@$(PEER_PYTHON) bench/run.py $(ARGS)

install: all
	@$(ACTIVATE) cmake --install build --prefix "$(PREFIX)"

clean:
	rm -rf build
