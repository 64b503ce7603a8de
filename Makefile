PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: example test lint bench install-frameworks

example: $(VENV)/has-examples
	$(BIN)/python examples/char_lm.py

test: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# The converters' tests run once their frameworks are installed. PyTorch for Linux is several GB.
install-frameworks: $(VENV)/has-frameworks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the project with one of its extras, and again whenever pyproject.toml changes.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
