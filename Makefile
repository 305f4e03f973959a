PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint reference

run: .venv/installed-all
	$(BIN)/pcdyn reproduce --out pcdyn-results

test: .venv/installed-dev
	$(BIN)/pytest -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

reference: .venv/installed-dev
	$(BIN)/python docs/build_reference.py

# The stem names the extra to install.
.venv/installed-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
