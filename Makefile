PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench docs wheel gpu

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

# Uses the Python environment that already holds CuPy, and installs nothing.
gpu:
	$(PYTHON) backends/cupy/check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
