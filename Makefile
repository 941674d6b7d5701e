# A thin front for the CMake presets. scripts/setup.sh installs the dependencies.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DELETE_ON_ERROR:

PREFIX ?= /usr/local
BUILD ?= build
DIST ?= dist
PRESET ?= default
# 1 or 0. By default, whether this machine has an NVIDIA GPU.
override CUDA := $(or $(filter 0 1,$(CUDA)),$(shell nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU' && echo 1 || echo 0))
export CUDA
export JOBS ?= $(shell . scripts/environments.sh && compile_jobs)
# A file name reaches the demo as it was typed, dollar signs and all.
override DATA := $(value DATA)
export DATA
ACTIVATE := . $(BUILD)/activate &&
COMPILE := $(ACTIVATE) cmake --build $(BUILD) --parallel $(JOBS)
SANITIZED := $(BUILD)/sanitize
FUZZ_SECONDS ?= 600
# One more than the cores, since the tests of faults mostly wait. So no thread may spin.
CTEST = OMP_WAIT_POLICY=passive ctest --output-on-failure --no-tests=error --timeout 300 \
  --parallel $$(($(JOBS) + 1)) --test-dir
TESTS := $(BUILD)/tests/meshtrain_tests
# torch, torchtitan and transformers, for comparisons only.
PEER_PYTHON = . scripts/environments.sh && "$$(python_environment peer "$$PWD/bench/requirements.txt")/bin/python"
PYTEST = $(PEER_PYTHON) -m pytest -p no:cacheprovider -p allowed_skips -rs
# $(call with_wheel,FOLDER,CUDA) tells the tests of a wheel, and of the Python with its PyTorch.
with_wheel = . scripts/environments.sh && \
  export MESHTRAIN_TEST_WHEELS=build/wheels/$(1) MESHTRAIN_TEST_PYTHON="$$(CUDA=$(2) wheel_python)"

.PHONY: all demo tests test test-interop test-cuda-build test-packages test-released test-gpu \
  sanitized test-sanitize fuzz soak lint format bench bench-gpu install package wheel clean configure

all: configure
	@$(COMPILE) --target meshtrain

# CMake cannot change compilers in place, so another environment starts the build afresh.
configure:
	@mkdir -p $(BUILD)
	@scripts/setup.sh > $(BUILD)/activate.new
	@cmp -s $(BUILD)/activate.new $(BUILD)/activate || rm -rf $(BUILD)/CMakeCache.txt $(BUILD)/build.ninja
	@mv $(BUILD)/activate.new $(BUILD)/activate
	@[ -e $(BUILD)/build.ninja ] || { $(ACTIVATE) cmake --preset $(PRESET) -B $(BUILD) -DMESHTRAIN_CUDA=$(CUDA); }

demo: all
	@scripts/demo.sh "$$DATA"

tests: configure
	@$(COMPILE)

test: tests
	@$(ACTIVATE) $(CTEST) $(BUILD)

test-interop: all
	@. scripts/environments.sh && export MESHTRAIN_TEST_MPI="$$(mpi_environment)" && \
	  $(PYTEST) tests/interop

# Needs no GPU. The CUDA wheel must install and train on the CPU, and its program must run on a test
# double of CUDA and NCCL.
test-cuda-build: tests
	@$(MAKE) --no-print-directory CUDA=1 DIST=build/wheels/cuda wheel
	@. build/wheel-cuda/activate && cmake --build build/wheel-cuda --parallel $(JOBS) --target cuda_double cuda_misuse
	@MESHTRAIN_TEST_PROGRAM="$$PWD/build/wheel-cuda/bin/meshtrain" $(TESTS) --gtest_filter='AnyBuild.*'
	@$(call with_wheel,cuda,1) && $(PYTEST) tests/cuda_double tests/packaging/test_packages.py::test_wheel

# The CPU wheel, the last commit by its git URL, and the archive.
test-packages: package
	@$(MAKE) --no-print-directory CUDA=0 DIST=build/wheels/cpu wheel
	@$(call with_wheel,cpu,0) && $(PYTEST) tests/packaging

# The last release's examples and each release's stored data, against today's install. It needs the git history.
test-released: all
	@$(ACTIVATE) $(PYTEST) tests/released

test-gpu:
	@$(MAKE) --no-print-directory CUDA=1 tests
	@MESHTRAIN_TEST_GPU=1 $(TESTS) --gtest_filter='*Gpu*'

sanitized:
	@$(MAKE) --no-print-directory CUDA=0 CLANG=1 PRESET=sanitize BUILD=$(SANITIZED) tests

test-sanitize: sanitized
	@. $(SANITIZED)/activate && $(CTEST) $(SANITIZED) --label-regex unit

fuzz: sanitized
	@. $(SANITIZED)/activate && scripts/fuzz.sh $(SANITIZED) $(FUZZ_SECONDS) $(PARSERS)

soak: tests
	@MESHTRAIN_TEST_SOAK_STEPS=2000 MESHTRAIN_TEST_KILLS=50 $(TESTS) --gtest_filter='Fault.Soak*'
	@MESHTRAIN_TEST_SOAK_STEPS=300 $(TESTS) --gtest_filter='Bitwise.*Mesh*'

lint: configure
	@scripts/lint.sh

format:
	@scripts/lint.sh --fix

bench: all
	@$(ACTIVATE) cmake --build $(BUILD) --target microbench accounting
	@. scripts/environments.sh && overlay=$$(torchtitan_overlay) && export MESHTRAIN_BENCH_TORCHTITAN=$$overlay && \
	  $(PEER_PYTHON) bench/run.py $(ARGS)

# The peer needs only PyTorch, so one that is installed already will do.
bench-gpu:
	@$(MAKE) --no-print-directory CUDA=1 all
	@python=python3; python3 -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null || \
	  python=$$(. scripts/environments.sh && CUDA=1 wheel_python); \
	  "$$python" bench/certify.py outputs/bench-gpu --build $(BUILD) --only benchmark $(ARGS)

install: all
	@$(ACTIVATE) cmake --install $(BUILD) --prefix "$(PREFIX)"

package: all
	@$(COMPILE) --target package

# It replaces the last one, so that dist/meshtrain-*.whl names one file.
wheel:
	@. scripts/environments.sh && python=$$(wheel_python) && \
	  tools=$$(python_environment wheel-tools "$$PWD/python/build-requirements.txt") && \
	  rm -f "$(DIST)"/meshtrain-*.whl && \
	  MESHTRAIN_PYTHON=$$python "$$tools/bin/pip" wheel --verbose --no-deps --no-build-isolation --wheel-dir "$(DIST)" .

clean:
	rm -rf $(BUILD)
