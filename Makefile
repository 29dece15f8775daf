PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: run test test-slow lint bench

run: .venv/core
	$(BIN)/solorl compare demo --out runs/demo

test: .venv/dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

test-slow: .venv/dev .venv/bench
	$(BIN)/pytest --quiet -m slow

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(CC) -fsyntax-only -Wall -Wextra -Werror src/solorl/engine/kernels/native/*.c

bench: .venv/bench
	$(BIN)/python benchmarks/against_trl.py
	$(BIN)/python benchmarks/larger_models.py
	$(BIN)/python benchmarks/bfloat16.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/dev .venv/bench: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$(@F)]'
	touch $@ .venv/core
