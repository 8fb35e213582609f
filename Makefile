PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: run test test-slow lint stubs bench

run: $(READY)  ## Start both services, stream one answer, and stop
	@$(BIN)/python scripts/demo.py

test: $(READY)
	$(BIN)/pytest

test-slow: $(READY)  ## The tests that need large checkpoints
	$(BIN)/pytest -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	@fresh=$$(mktemp -d) && scripts/generate_stubs.sh $$fresh && \
		diff -r -x __pycache__ $$fresh/tandem/v1 tandem/v1 || { echo "The stubs are stale: run make stubs"; exit 1; }

stubs:
	scripts/generate_stubs.sh

bench: $(READY)
	$(BIN)/python -m benchmarks

$(READY): pyproject.toml constraints-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --constraint constraints-dev.txt --editable ".[dev]"
	@touch $@
