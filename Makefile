PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu

demo: .venv/demo.installed
	$(BIN)/python backends/numpy/digits.py

test: .venv/dev.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

# Uses the Python environment that already holds CuPy, and installs nothing.
gpu:
	$(PYTHON) backends/cupy/check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
