PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test test-install test-formats lint schemas setup

demo: $(READY)
	$(BIN)/harness run examples/digits/const.yaml

test: $(READY)
	$(BIN)/pytest -n 2

# Builds the wheel, and installs it and the git HEAD into a new environment.
test-install: $(READY)
	$(BIN)/pytest -m install

# Resumes every sample of another tool's checkpoint through the command, and has real Determined load an export.
test-formats: $(READY)
	$(BIN)/pytest -n 2 -m formats

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

schemas: $(READY)
	$(BIN)/python schemas/generate.py

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,examples]'
	touch $@
