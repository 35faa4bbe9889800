PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/trial-harness
TORCH := $(subst ==,-,$(shell grep '^torch==' constraints.txt))
# Horovod is compiled against one torch.
HOROVOD := $(CACHE)/horovod-layer-$(TORCH)
XLA := $(CACHE)/xla-2.9
XLA_HAS_THIS_CHECKOUT := $(XLA)/has$(subst /,-,$(CURDIR))
SEAWEEDFS := $(CACHE)/seaweedfs
AZURITE := $(CACHE)/azurite-3.35.0
STORES := $(CACHE)/stores-layer
NEWEST := $(CACHE)/newest-torch
DETERMINED := $(CACHE)/determined-0.38.1-layer
PEERS := $(CACHE)/peers-layer
S3_CLIENTS := $(CACHE)/s3-clients
DASHBOARDS := $(CACHE)/peer-dashboards
JS_CHECKERS := typescript@5.9.3 openapi-typescript@7.13.0 @biomejs/biome@2.6.12
JS := $(CACHE)/js-$(firstword $(shell echo $(JS_CHECKERS) | cksum))
# Modules that were not compiled as they were installed are compiled when first imported, and must stay so.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-slurm test-install test-backends test-horovod test-xla test-torch-2.9 lint schemas
.PHONY: test-stores test-browser test-gpu test-newest-torch lint-page
.PHONY: soak bench bench-dashboard bench-memory bench-search setup setup-horovod setup-xla setup-determined setup-stores

# Makes an environment that has all of .venv's packages, beneath those that are then installed into it.
define layer
	rm -f $(1)/bin/python*  # venv would keep the links to another checkout's Python
	$(BIN)/python -m venv --without-pip $(1)
	$(BIN)/python -c '$(FIND_SITE); print(f"import site; site.addsitedir({site!r})")' \
		> "$$($(1)/bin/python -c '$(FIND_SITE); print(site)')/layer.pth"
endef
own_command = sed '1s|.*|\#!$(1)/bin/python|' $(BIN)/harness > $(1)/bin/harness && chmod +x $(1)/bin/harness
ONLY_LOOPBACK = unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh
FIND_SITE := import sysconfig; site = sysconfig.get_path("purelib")

demo: $(READY)
	$(BIN)/harness run examples/digits/const.yaml

test: $(READY)
	$(BIN)/pytest -n 3

# The tests marked slow, in all folders or in TESTS. Many wait, so more run at once. One downloads distilgpt2.
test-slow: setup-determined
	DETERMINED_PYTHON=$(DETERMINED)/bin/python $(BIN)/pytest -n 4 -m 'slow and not (horovod or xla or gpu)' $(TESTS)

# The stores' clients look for a cloud's metadata service, so these run in a network namespace with only loopback.
test-stores: setup-stores
	PATH="$(SEAWEEDFS)/bin:$(AZURITE)/node_modules/.bin:$$PATH" $(ONLY_LOOPBACK) \
		$(STORES)/bin/python -m pytest -n 3 -m stores $(TESTS)

# Needs `chromium` on the PATH, or its path in CHROMIUM.
test-browser: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m browser $(TESTS)

test-backends: test-horovod test-xla test-torch-2.9

test-horovod: setup-horovod
	$(HOROVOD)/bin/python -m pytest -n 2 -m horovod

test-xla: $(XLA_HAS_THIS_CHECKOUT)
	$(XLA)/bin/pytest -n 2 -m xla

# The tests of `make test` that depend on torch's release, on the oldest that the package takes.
test-torch-2.9: $(XLA_HAS_THIS_CHECKOUT)
	$(XLA)/bin/pytest -n 2 -m 'oldest_torch and not (slow or horovod or xla or gpu)'

# The same on the torch that pip installs today, with Horovod built for it. That takes about 6 GB, so CI leaves it out.
test-newest-torch:
	test -x $(NEWEST)/bin/python || $(PYTHON) -m venv --clear $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --upgrade torch --editable '.[test]'
	$(NEWEST)/bin/pytest -n 2 -m 'oldest_torch and not (slow or horovod or xla or gpu)'
	env -u MAKEFLAGS $(NEWEST)/bin/harness install horovod
	$(NEWEST)/bin/pytest -n 2 -m 'horovod and not slurm'

# Takes one free GPU, or two for the tests of NCCL. Its trials take turns on it, so more at once would only wait.
test-gpu: $(READY)
	$(BIN)/python -c 'import torch; torch.cuda.is_available() or exit(f"torch {torch.__version__} finds no GPU.")'
	$(BIN)/pytest -m gpu; passed=$$?; $(BIN)/python benchmarks/gpu/measure.py && exit $$passed

# Starts a cluster of two nodes for each test, which needs root. They mostly wait, so more run at once.
test-slurm: $(READY)
	$(BIN)/pytest -n 4 -m 'slurm and not horovod'

# Takes about fifty minutes, and wants the machine to itself. PARTS chooses among the files in benchmarks/speed/parts.
# Ray looks for other hosts, so all runs in a network namespace with only loopback.
bench: setup-determined $(PEERS)/ready $(SEAWEEDFS)/ready $(S3_CLIENTS)/ready
	$(call layer,$(PEERS))
	$(DETERMINED)/bin/python -m pip install --quiet pytorch-ignite
	PATH="$(SEAWEEDFS)/bin:$(S3_CLIENTS)/bin:$$PATH" DETERMINED_PYTHON=$(DETERMINED)/bin/python $(ONLY_LOOPBACK) \
		$(PEERS)/bin/python benchmarks/speed/measure.py $(PARTS)

# Takes about fifteen minutes. The peers call home, so all runs in a network namespace with only loopback. PARTS chooses
# among starting, drawing, growth and watching.
bench-dashboard: $(READY) $(DASHBOARDS)/ready
	PEERS=$(DASHBOARDS) $(ONLY_LOOPBACK) $(BIN)/python benchmarks/dashboard/measure.py $(PARTS)

bench-memory: $(READY)
	$(BIN)/python benchmarks/memory/measure.py

# 1,000 faults take about 40 minutes.
soak: $(READY)
	unshare --map-root-user --mount $(BIN)/python benchmarks/soak/measure.py $(or $(FAULTS),1000) $(SEED)

bench-search: $(READY)
	$(BIN)/python benchmarks/search/measure.py

# Builds the wheel, and installs it and the git HEAD into a new environment.
test-install: $(READY)
	$(BIN)/pytest -m install

lint: lint-page
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	for folder in examples/*/ benchmarks/*/; do $(BIN)/mypy $$folder || exit; done  # each has a model_def
	$(BIN)/lint-imports --no-cache

# The page's JSDoc types are checked against the API's own description.
lint-page: $(READY) $(JS)/ready
	mkdir -p build
	$(BIN)/python -c 'import json, harness.web.app as web; print(json.dumps(web.create_app().openapi()))' > build/openapi.json
	$(JS)/node_modules/.bin/openapi-typescript build/openapi.json --default-non-nullable=false --output build/api-schema.d.ts
	$(JS)/node_modules/.bin/tsc
	$(JS)/node_modules/.bin/biome ci --error-on-warnings

schemas: $(READY)
	$(BIN)/python schemas/generate.py

setup: $(READY)

# Several checkouts share the cache, so each use lays the environment over this checkout's .venv.
setup-horovod: $(READY) $(HOROVOD)/ready
	$(call layer,$(HOROVOD))

setup-determined: $(READY) $(DETERMINED)/ready
	$(call layer,$(DETERMINED))

setup-stores: $(READY) $(STORES)/ready $(SEAWEEDFS)/ready $(AZURITE)/ready
	$(call layer,$(STORES))

# Hundreds of processes import these modules, so all are compiled, except for the many that none of them needs.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev,test,examples,s3]'
	$(BIN)/python -m compileall -qq -j 0 -x '/(tests|testing/_internal|transformers/models)/' .venv/lib harness trial_api
	touch $@

# Needs cmake and a C++ compiler. It is not optimized, which saves minutes. Its own assertions fail, so they stay off.
$(HOROVOD)/ready: | $(READY)
	rm -rf $(HOROVOD)
	$(call layer,$(HOROVOD))
	$(call own_command,$(HOROVOD))
	env -u MAKEFLAGS HOROVOD_DEBUG=1 CXXFLAGS=-DNDEBUG $(HOROVOD)/bin/harness install horovod
	touch $@

# Needs micromamba, since PyPI's torch 2.9 comes with gigabytes of CUDA.
$(XLA)/ready:
	rm -rf $(XLA)
	micromamba create --quiet --yes --prefix $(XLA) --channel conda-forge python=3.11 'pytorch=2.9.*=cpu_generic*' pip
	touch $@

$(DETERMINED)/ready: | $(READY)
	rm -rf $(DETERMINED)
	$(call layer,$(DETERMINED))
	$(DETERMINED)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts determined==0.38.1 'setuptools<80'
	touch $@

$(SEAWEEDFS)/ready:
	rm -rf $(SEAWEEDFS)
	micromamba create --quiet --yes --prefix $(SEAWEEDFS) --channel conda-forge seaweedfs
	touch $@

$(STORES)/ready: | $(READY)
	rm -rf $(STORES)
	$(call layer,$(STORES))
	$(call own_command,$(STORES))
	$(STORES)/bin/python -m pip install --quiet --no-compile --constraint constraints.txt gcsfs adlfs gcp-storage-emulator
	touch $@

# Needs Node.js.
$(AZURITE)/ready:
	npm install --silent --no-audit --no-fund --prefix $(AZURITE) $(subst -,@,$(notdir $(AZURITE)))
	touch $@

$(PEERS)/ready: | $(READY)
	rm -rf $(PEERS)
	$(call layer,$(PEERS))
	$(call own_command,$(PEERS))
	$(PEERS)/bin/python -m pip install --quiet --constraint constraints.txt 'ray[tune]==2.61.0' torch_checkpointing==0.1.1
	touch $@

$(S3_CLIENTS)/ready:
	rm -rf $(S3_CLIENTS)
	micromamba create --quiet --yes --prefix $(S3_CLIENTS) --channel conda-forge s5cmd rclone
	touch $@

$(DASHBOARDS)/ready:
	$(PYTHON) -m venv --clear $(DASHBOARDS)
	$(DASHBOARDS)/bin/pip install --quiet tensorboard==2.22.0 optuna-dashboard==0.21.0 trackio==0.47.0 plotly==7.3.0
	touch $@

$(JS)/ready:
	npm install --silent --no-audit --no-fund --prefix $(JS) $(JS_CHECKERS)
	touch $@

setup-xla: $(XLA_HAS_THIS_CHECKOUT)

$(XLA_HAS_THIS_CHECKOUT): $(XLA)/ready pyproject.toml constraints.txt
	rm -f $(XLA)/has-*
	grep -v '^torch==' constraints.txt > $(XLA)/constraints.txt
	$(XLA)/bin/pip install --quiet --no-compile --constraint $(XLA)/constraints.txt --editable '.[test,xla]'
	touch $@
