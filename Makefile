PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test test-ranks test-examples bench-memory test-install test-formats lint schemas setup

demo: $(READY)
	$(BIN)/harness run examples/digits/const.yaml

test: $(READY)
	$(BIN)/pytest -n 2

# Every feature on each of DDP, ZeRO and FSDP, and every pair of layouts.
test-ranks: $(READY)
	$(BIN)/pytest -n 2 -m ranks

# Downloads distilgpt2, and fine-tunes it under FSDP.
test-examples: $(READY)
	$(BIN)/pytest -m examples

bench-memory: $(READY)
	$(BIN)/python benchmarks/memory/measure.py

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
	for folder in examples/*/ benchmarks/*/; do $(BIN)/mypy $$folder || exit; done  # each has a model_def
	$(BIN)/lint-imports --no-cache

schemas: $(READY)
	$(BIN)/python schemas/generate.py

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,examples]'
	touch $@
