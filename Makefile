PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EMULATOR_VENV ?= build/venv-emulator

.PHONY: demo test lint bench docs wheel gpu cupy-on-cpu

demo: $(VENV)/demo.installed
	$(BIN)/python backends/numpy/digits.py

test: $(VENV)/dev.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/docs.installed
	$(BIN)/python -m pdoc --docformat numpy --no-show-source -o build/docs xcanon xcanon.estimators xcanon.plot

wheel:
	PYTHON=$(PYTHON) .ci/wheel

# Uses the Python environment that already holds CuPy or JAX, and installs nothing.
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
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
