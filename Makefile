PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint notebooks

demo: $(VENV)/.installed
	$(BIN)/jaxvcm demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs each notebook and stores its output, so that it shows its figures when opened. With STORE= it only runs them.
STORE ?= --inplace
notebooks: $(VENV)/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute $(STORE) --timeout=900 notebooks/*.ipynb

$(BIN)/python:
	@$(PYTHON) -V || { echo 'Install $(PYTHON), or give its path: make PYTHON=/path/to/python'; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed
