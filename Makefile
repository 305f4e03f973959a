PYTHON ?= python3
BIN := .venv/bin

NEWEST ?= python3.13
QUICK := tests/core/test_continuous.py::TestAccuracy tests/predictive/test_learning.py \
	tests/spiking/test_translate.py tests/spiking/test_runs.py \
	tests/fitting/test_fit.py::test_tied_parameters_take_one_value

.PHONY: run test test-slow test-all test-newest lint docs

run: .venv/installed-all
	$(BIN)/pcdyn reproduce --out pcdyn-results

test: .venv/installed-dev
	PCDYN_TEST_UNOPTIMISED=1 $(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test-slow: .venv/installed-dev
	PCDYN_TEST_UNOPTIMISED=1 $(BIN)/pytest -n 2 --dist worksteal -m slow

test-all: .venv/installed-dev
	$(BIN)/pytest -n auto

# JAX's newest release needs a later Python than the oldest that pcdyn supports. These tests also
# cover the optimisers of XLA and Numba.
test-newest: .venv-newest/installed
	.venv-newest/bin/pytest -n 2 $(QUICK)

.venv-newest/installed: pyproject.toml
	$(NEWEST) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --editable . hypothesis pytest pytest-xdist
	touch $@

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

# Material's notice is about MkDocs 2, which it does not install.
docs: .venv/installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# The stem names the extra to install.
.venv/installed-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
