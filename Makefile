PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: run test test-slow test-lowest lint bench

run: .venv/core
	$(BIN)/solorl compare race --out runs/race

test: .venv/dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m 'not slow and not thorough'

test-slow: .venv/dev .venv/bench
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m 'thorough and not slow'
	$(BIN)/pytest --quiet -m slow

# pytest's plugins stay off, since an older release may lack the one that the newer release announces.
test-lowest: .venv/dev
	rm -rf .venv/lowest
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --target .venv/lowest $$($(BIN)/python .ci/lowest.py)
	PYTHONPATH=$(CURDIR)/.venv/lowest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest --quiet -p pytest_timeout \
		tests/cli/test_program.py tests/recipes/test_limits.py tests/tasks/files/test_saved_forms.py \
		tests/tasks/files/test_sources.py tests/tasks/files/test_text.py tests/test_decimals.py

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
