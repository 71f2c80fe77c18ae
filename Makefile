# `make train ARGS="model=baby"` passes overrides, and `make test ARGS="-k gates"` pytest's options.
PYTHON ?= python3
VENV ?= .venv
# A requirement such as torch==2.13.0 chooses a build.
TORCH ?= torch
BIN := $(VENV)/bin

.PHONY: train gate test lint

train gate: $(VENV)/installed
	$(BIN)/orthotrain $@ $(ARGS)

test: $(VENV)/installed-test
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" -e .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" -e ".[$*]"
	touch $@ $(VENV)/installed $(VENV)/installed-test
