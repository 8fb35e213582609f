PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
INSTALL_LOG := .venv/install.log
PROGRAMS := .venv-programs

# None of these may download anything or need another language's toolchain.
QUICK_TESTS := tests/tandem tests/compatibility tests/clients/python/test_options.py \
	$(addprefix tests/engine_service/, cache scheduling options device intake request plugins server strategies \
		sampling/test_selection.py kernels/test_layout.py test_oracle.py \
		'test_parity.py::test_any_combination_of_options[0]' 'test_parity.py::test_family[t5]') \
	$(addprefix tests/preprocess_service/, engines/test_relay.py fronts/http/test_openai.py) \
	--deselect tests/compatibility/test_release.py::test_stored_inputs_with_media \
	--deselect tests/preprocess_service/engines/test_relay.py::test_torch_is_never_loaded

.PHONY: run test test-quick test-slow lint stubs bench

run: $(READY)  ## Start both services, stream one answer, and stop
	@$(BIN)/python scripts/demo.py

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-quick: $(READY)  ## A broad subset on tiny models, with no download
	HF_HUB_OFFLINE=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(QUICK_TESTS)

test-slow: $(READY) $(PROGRAMS)/ready  ## The tests that need large checkpoints, or other programs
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

# Apart from .venv, so that their dependencies neither limit Tandem's nor hide a missing one.
$(PROGRAMS)/ready: tests/programs/requirements.txt constraints-dev.txt
	$(PYTHON) -m venv $(PROGRAMS)
	$(PROGRAMS)/bin/pip install --quiet --constraint constraints-dev.txt --requirement $<
	@touch $@
