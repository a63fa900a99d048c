PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test test-slow lint bench chaos

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	PATH="$(CURDIR)/$(BIN):$$PATH" launch/local.sh $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

chaos: install
	$(BIN)/python tests/chaos.py $(ARGS)
