# Each target builds what it needs in a venv of its own. `make help` lists them.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
WORKERS ?= 2
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13

# The tests start many interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
REQUIREMENTS := $(wildcard requirements/*.txt)
# Each release of TorchRec works with one release of torch.
INTEGRATIONS := $(filter-out $(if $(filter 2.13.%,$(TORCH)),,requirements/integrations/torchrec%), \
	$(wildcard requirements/integrations/*.txt))

# Install a list of requirement files: each *.no-deps.txt last, and without its dependencies.
define install
$(PIP) torch==$(TORCH) $(addprefix -r ,$(filter-out %.no-deps.txt,$1))
$(PIP) --no-deps $(addprefix -r ,$(filter %.no-deps.txt,$1))
endef

.PHONY: help demo test integrations lint docs sweep modelopt zoo timm bench versions oldest newest packages clean

help:
	@grep -hE '^[a-z]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 14

demo: $(VENV)/.package ## Check that 1, 2 and 3 ranks give one model the same bits
	$(BIN)/shardinit verify

# A file stays on one worker, so that its fixtures are set up once.
test: $(VENV)/.tests ## Run the test suite, except the integrations
	$(BIN)/pytest -n $(WORKERS) --dist loadfile

# One worker: these tests keep the cores busy with their ranks.
integrations: $(VENV)/.integrations ## Install TorchRec and other heavy libraries, and test with them
	$(BIN)/pytest -m "integration and not sweep"

lint: $(VENV)/.tests ## Check style, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_imports.py src/shardinit

# It reads the source without importing it, so it needs no torch. The tests run its examples.
docs: .venv-docs/.site ## Build the docs as a site in build/site, and fail on a broken link
	PATH="$(CURDIR)/.venv-docs/bin:$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build

sweep: $(VENV)/.integrations ## Run the long tests, except the zoo
	$(BIN)/pytest -m sweep --ignore tests/zoo

modelopt: ## Compare ModelOpt's checkpoints with its own decoder, in a venv of its own
	$(MAKE) .venv-modelopt/.tests VENV=.venv-modelopt
	.venv-modelopt/bin/pip install --quiet torch==$(TORCH) -r requirements/modelopt/modelopt.txt
	.venv-modelopt/bin/python -c "import modelopt"
	.venv-modelopt/bin/pytest -m sweep tests/integrations/test_packed_libraries.py::test_modelopt

zoo: $(VENV)/.integrations ## Compare the models of transformers, diffusers, peft and timm with eager torch
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -m sweep tests/zoo --ignore tests/zoo/test_timm.py
	$(MAKE) timm VENV=.venv-timm TORCH=2.14.1

# timm needs torchvision, which does not import beside the CPU build of torch 2.13.
timm: $(VENV)/.tests
	$(PIP) torch==$(TORCH) -r requirements/zoo/timm.txt
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -m sweep tests/zoo/test_timm.py

bench: $(VENV)/.tests ## Measure shardinit and its peers, and update docs/performance.md
	$(BIN)/python -m benchmarks

versions: oldest newest ## Run the suite on the oldest and the newest torch (several GB each)

# The lowest versions that pyproject.toml allows. Most tests name things of a newer transformers.
LOWEST = $(OLDEST_PYTHON) tools/lowest_versions.py
oldest: extras
	$(MAKE) .venv-oldest/.tests VENV=.venv-oldest TORCH=2.11.0 PYTHON=$(OLDEST_PYTHON)
	.venv-oldest/bin/pip install --quiet -r requirements/test.txt
	.venv-oldest/bin/pip install --quiet $$($(LOWEST))
	.venv-oldest/bin/pytest -n $(WORKERS) --dist loadfile
	.venv-oldest/bin/pip uninstall --quiet --yes kernels
	.venv-oldest/bin/pip install --quiet $$($(LOWEST)) $$($(LOWEST) transformers hub)
	.venv-oldest/bin/pytest -m "not sweep" tests/test_internals.py tests/storage/test_hub.py \
		tests/integrations/test_from_pretrained.py tests/integrations/test_transformers.py \
		tests/integrations/test_packed.py \
		-k "(test_internals and not training_stack) or each_node_downloads_once \
		or gives_what_it_gives_in_one_process or prefix_may_be_present or every_way_in"

# TorchRec's bound is the release that `make integrations` tests.
EXTRAS = accelerate bitsandbytes diffusers gcs http peft s3 torchao trl
extras: ## Test the integrations on the lower bounds of their extras
	$(MAKE) .venv-extras/.integrations VENV=.venv-extras PYTHON=$(OLDEST_PYTHON)
	.venv-extras/bin/pip install --quiet torch==$(TORCH) $$($(LOWEST) $(EXTRAS))
	.venv-extras/bin/pytest -m "integration and not sweep" tests/storage tests/integrations \
		$(addprefix --ignore tests/integrations/,megatron torchrec torchtitan)

newest:
	$(MAKE) test integrations VENV=.venv-newest TORCH=2.16.0 PYTHON=$(NEWEST_PYTHON)

packages: ## Install a wheel, an sdist and a git URL of HEAD into clean venvs, and run each
	PYTHON=$(PYTHON) TORCH=$(TORCH) tools/check_packages.sh

clean: ## Remove the venvs and everything built
	rm -rf .venv* build dist

$(VENV)/.runtime: requirements/runtime.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==$(TORCH) -r requirements/runtime.txt
	touch $@

$(VENV)/.package: $(VENV)/.runtime pyproject.toml CMakeLists.txt $(wildcard native/*)
	$(PIP) --no-build-isolation --no-deps --editable .
	touch $@

$(VENV)/.tests: $(REQUIREMENTS) | $(VENV)/.package
	$(call install,$(REQUIREMENTS))
	touch $@

# The suite's own requirements are given again, so that no library moves their pins.
$(VENV)/.integrations: $(INTEGRATIONS) $(VENV)/.tests
	$(call install,$(REQUIREMENTS) $(INTEGRATIONS))
	touch $@

.venv-docs/.site: requirements/docs/site.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/python -m pip install --quiet -r $<
	touch $@

include native/checks.mk
include tools/gpu.mk
