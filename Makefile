PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/trial-harness
TORCH := $(subst ==,-,$(shell grep '^torch==' constraints.txt))
# Horovod is compiled against one torch.
HOROVOD := $(CACHE)/horovod-$(TORCH)
XLA := $(CACHE)/xla-2.9
SEAWEEDFS := $(CACHE)/seaweedfs
DETERMINED := $(CACHE)/determined-0.38.1-$(TORCH)
# The other environments compile only the modules that they import, and must be able to keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-ranks test-backends test-horovod test-xla test-torch-2.9 test-examples bench-memory bench-search test-install test-formats lint schemas
.PHONY: bench test-platform test-parity test-slurm test-s3 setup setup-horovod setup-xla setup-others

demo: $(READY)
	$(BIN)/harness run examples/digits/const.yaml

test: $(READY)
	$(BIN)/pytest -n 2

# Each feature on those of DDP, ZeRO and FSDP whose code differs for it, and resumes between layouts.
test-ranks: $(READY)
	$(BIN)/pytest -n 2 -m 'ranks and not horovod and not xla'

test-backends: test-horovod test-xla test-torch-2.9

test-horovod: $(HOROVOD)/ready
	$(HOROVOD)/bin/pip install --quiet --no-compile --constraint constraints.txt --editable '.[test]'
	$(HOROVOD)/bin/pytest -n 2 -m horovod

test-xla: setup-xla
	$(XLA)/bin/pytest -n 2 -m xla

# The tests of `make test` that depend on torch's release, on the oldest that the package takes.
test-torch-2.9: setup-xla
	$(XLA)/bin/pytest -n 2 -m 'oldest_torch and not (ranks or horovod or xla)'

# The longer tests of the commands and the scheduler: kills, searches and the sharing of slots.
test-platform: $(READY)
	$(BIN)/pytest -n 3 -m platform

# The same trial files here and on real Determined, and the longer tests of its scripts and launchers.
test-parity: $(READY) $(DETERMINED)/ready
	DETERMINED_PYTHON=$(DETERMINED)/bin/python $(BIN)/pytest -n 2 -m '(parity or scripts) and not horovod'

# Starts a cluster of two nodes for each test, which needs root. They mostly wait, so more run at once.
test-slurm: $(READY)
	$(BIN)/pytest -n 3 -m 'slurm and not horovod'

test-s3: $(READY) $(SEAWEEDFS)/ready
	PATH="$(SEAWEEDFS)/bin:$$PATH" $(BIN)/pytest -n 2 -m s3

# Downloads distilgpt2, and fine-tunes it under FSDP.
test-examples: $(READY)
	$(BIN)/pytest -m examples

# Takes about twenty minutes, and wants the machine to itself. PARTS chooses among saving, stepping, starting and growth.
bench: $(READY) $(DETERMINED)/ready
	$(DETERMINED)/bin/python -m pip install --quiet $(subst -,==,$(TORCH)) pytorch-ignite lightning
	PEERS_PYTHON=$(DETERMINED)/bin/python $(BIN)/python benchmarks/speed/measure.py $(PARTS)

bench-memory: $(READY)
	$(BIN)/python benchmarks/memory/measure.py

bench-search: $(READY)
	$(BIN)/python benchmarks/search/measure.py

# Builds the wheel, and installs it and the git HEAD into a new environment.
test-install: $(READY)
	$(BIN)/pytest -m install

# The longer tests of the commands that take a checkpoint, with a sample for each reader.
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

setup-horovod: $(HOROVOD)/ready

setup-others: $(SEAWEEDFS)/ready $(DETERMINED)/ready

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,test,examples,s3]'
	$(BIN)/python -m compileall -q harness trial_api  # as pip does for a wheel; hundreds of processes import them
	touch $@

# Needs cmake and a C++ compiler.
$(HOROVOD)/ready:
	$(PYTHON) -m venv --clear $(HOROVOD)
	$(HOROVOD)/bin/pip install --quiet --no-compile --constraint constraints.txt --editable '.[test]'
	env -u MAKEFLAGS $(HOROVOD)/bin/harness install horovod
	touch $@

# Needs micromamba, since PyPI's torch 2.9 comes with gigabytes of CUDA.
$(XLA)/ready:
	rm -rf $(XLA)
	micromamba create --quiet --yes --prefix $(XLA) --channel conda-forge python=3.11 'pytorch=2.9.*=cpu_generic*' pip
	touch $@

$(DETERMINED)/ready:
	$(PYTHON) -m venv --clear $(DETERMINED)
	$(DETERMINED)/bin/pip install --quiet --no-compile $(subst -,==,$(TORCH)) determined==0.38.1 'setuptools<80' tensorboard
	touch $@

$(SEAWEEDFS)/ready:
	rm -rf $(SEAWEEDFS)
	micromamba create --quiet --yes --prefix $(SEAWEEDFS) --channel conda-forge seaweedfs
	touch $@

setup-xla: $(XLA)/ready
	grep -v '^torch==' constraints.txt > $(XLA)/constraints.txt
	$(XLA)/bin/pip install --quiet --no-compile --constraint $(XLA)/constraints.txt --editable '.[test,xla]'
