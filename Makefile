PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
INSTALL_LOG := .venv/install.log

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
	scripts/generate_stubs.sh --check
	$(BIN)/python scripts/option_reference.py --check

stubs: $(READY)  ## Regenerate the stubs of every language, the client's keywords, and the docs' reference tables
	scripts/generate_stubs.sh
	$(BIN)/python scripts/option_reference.py

bench: $(READY)  ## Takes flags: make bench FLAGS=--baseline-only
	$(BIN)/python -m benchmarks $(FLAGS)

$(READY): pyproject.toml constraints-dev.txt
	@echo "Installing Tandem and its dependencies into .venv. This takes a few minutes; the log is $(INSTALL_LOG)."
	@$(PYTHON) -m venv .venv
	@{ $(BIN)/pip install --upgrade pip && $(BIN)/pip install --constraint constraints-dev.txt --editable ".[dev]"; } \
		>$(INSTALL_LOG) 2>&1 || { cat $(INSTALL_LOG) >&2; exit 1; }
	@echo "Installed."
	@touch $@
