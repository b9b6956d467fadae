PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EMULATOR_VENV ?= build/venv-emulator
TORCH_VENV ?= build/venv-torch
JAX_VENV ?= build/venv-jax
TORCH ?= torch==2.13.0

# The two workers share the programs that JAX compiles, and later runs reuse them.
JAX_CACHE := JAX_COMPILATION_CACHE_DIR=$(CURDIR)/build/jax-cache JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0.05
PYTEST := -m pytest -q -n 2 --dist worksteal
# pip would compile over four million lines to bytecode. Python keeps that of the few it imports.
INSTALL := -m pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test-quick test test-slow test-all test-torch trace-jax lint bench bench-peers docs wheel gpu cupy-on-cpu

demo: $(VENV)/demo.installed
	$(BIN)/python backends/numpy/digits.py

# BLAS's idle threads would spin on the other worker's core, which can double a test's CPU time.
test-quick test test-slow test-all test-torch cupy-on-cpu: export OPENBLAS_THREAD_TIMEOUT := 4

# tests/conftest.py says which tests each of these runs.
test-quick: $(VENV)/dev.installed
	$(BIN)/python $(PYTEST) --quick -rfE $(ARGS)

test: SELECT := not slow
test-slow: SELECT := slow
test test-slow test-all: $(VENV)/dev.installed
	$(JAX_CACHE) $(BIN)/python $(PYTEST) -m "$(SELECT)" $(ARGS)

# In an environment of its own, so that `make test` does not need PyTorch. JAX is there to
# compare gradients with.
test-torch:
	$(MAKE) VENV=$(TORCH_VENV) $(TORCH_VENV)/test.installed
	$(TORCH_VENV)/bin/python $(INSTALL) "$(TORCH)" jax
	XCANON_TEST_LIBRARIES=torch $(TORCH_VENV)/bin/python $(PYTEST) $(ARGS)

# In an environment of its own, whose JAX it changes. A newer PYTHON reaches newer versions.
trace-jax:
	$(MAKE) VENV=$(JAX_VENV) $(JAX_VENV)/formula.installed
	$(JAX_VENV)/bin/python $(INSTALL) pytest pytest-xdist
	.ci/trace-jax $(JAX_VENV)/bin/python -n 2 $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.outliers)

bench-peers: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks.peers $(ARGS)

docs: $(VENV)/docs.installed
	rm -rf build/docs docs/reference
	$(BIN)/python -m sphinx -q --fail-on-warning --conf-dir docs . build/docs

wheel:
	PYTHON=$(PYTHON) .ci/wheel

# Uses the Python environment that already holds CuPy, JAX or PyTorch, and installs nothing.
gpu:
	$(PYTHON) backends/cupy/check.py $(ARGS)

# `make gpu` on the emulator, in an environment of its own so that `make test` never sees CuPy.
cupy-on-cpu:
	$(PYTHON) backends/cupy/cupy_on_cpu/requirements.py
	$(MAKE) VENV=$(EMULATOR_VENV) $(EMULATOR_VENV)/emulator.installed
	$(MAKE) gpu PYTHON=$(EMULATOR_VENV)/bin/python ARGS="--emulator --workers 2 $(ARGS)"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) -e ".[$*]"
	touch $@
