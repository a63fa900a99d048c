# The first that is supported: macOS's own python3 is too old, and Homebrew's may be too new.
SUPPORTED := import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))
PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11; do \
	$$name -c '$(SUPPORTED)' 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin

.PHONY: install run test test-slow lint bench chaos

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(or $(PYTHON),$(error Install Python 3.11, 3.12 or 3.13, or name it with PYTHON=)) -m venv .venv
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
