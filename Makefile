# Each target does its own set-up, in .venv and build/, and uses the PyTorch that $(PYTHON) has, if any.
# Delete both folders to start again with another Python.
#
#   make demo         attention and the experts, on the best device present
#   make test         the C++ tests, then the Python tests
#   make build        build incrementally; then run, say, .venv/bin/python -m pytest tests/masks
#                     Python files and kernels are read live, so only host C++ needs a rebuild
#   make test-cpp     the C++ tests alone, then examples/cpp against an installation; GTEST_FILTER='Mask*' picks tests
#   make test-paddle  the Paddle front end, with Paddle's CPU package
#   make test-sanitized  the C++ tests and the operators' CPU tests under ASan and UBSan [TESTS=tests/masks]
#   make lint         ruff, mypy, clang-format and clang-tidy
#   make gpu-check    GPU tests and compute-sanitizer, then the benchmark
#                     [FAMILY=attention] [STEPS='tests random sanitizers bench'] [BENCH_FLAGS=...] [LOGS=build/logs]
#   make gpu-check-cpp  examples/cpp against an installation, on the CPU and the GPU
#   make install      install the C++ library, with no Python in it [PREFIX=/usr/local]
#   make wheel        build the wheel into dist/
#   make wheelhouse   fill wheelhouse/, with which these targets work on a GPU machine that has no network
#                     [FOR_PYTHON=3.12] [GPU_ARCH=sm_90a] [KERNELS='bf16.d128 mask']
#   make setup        only the set-up, from wheelhouse/ if that is up to date

PYTHON ?= python3
LOGS ?= build/logs
FOR_PYTHON ?= 3.12
GPU_ARCH ?= sm_90a
PREFIX ?= /usr/local
export FAMILY STEPS BENCH_FLAGS LOGS FOR_PYTHON GPU_ARCH KERNELS PREFIX TESTS

TASKS = build demo test test-cpp test-paddle test-sanitized lint gpu-check gpu-check-cpp install wheel wheelhouse setup

.PHONY: $(TASKS)
.NOTPARALLEL:

$(TASKS):
	@$(or $(wildcard .venv/bin/python),$(PYTHON)) -u -m tools $@
