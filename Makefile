# make build        build incrementally; then run, say, .venv/bin/python -m pytest tests/masks
#                   Python files and kernels/*.cuh are read live, so only host C++ needs a rebuild.
# make test-cpp     the C++ tests; GTEST_FILTER='Mask*' picks some

PYTHON ?= python3
TASK = @$(PYTHON) -m tools

.PHONY: build test-cpp

build test-cpp:
	$(TASK) $@
