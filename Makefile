# Each target builds what it needs in a venv of its own. `make help` lists them.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# Each release of TorchRec works with one release of torch.
REQUIREMENTS := $(filter-out $(if $(filter 2.13.%,$(TORCH)),,requirements/torchrec%), \
	$(wildcard requirements/*.txt))
NO_DEPS := $(filter %.no-deps.txt,$(REQUIREMENTS))
WITH_DEPS := $(filter-out $(NO_DEPS),$(REQUIREMENTS))

.PHONY: help demo test lint sweep zoo bench versions oldest newest packages clean

help:
	@grep -hE '^[a-z]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 12

demo: $(VENV)/.package ## Check that 1, 2 and 3 ranks give one model the same bits
	$(BIN)/shardinit verify

test: $(VENV)/.tests ## Run the test suite
	$(BIN)/pytest

lint: $(VENV)/.tests ## Check style, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_imports.py src/shardinit

sweep: $(VENV)/.tests ## Run the long tests, except the zoo
	$(BIN)/pytest -m sweep --ignore tests/zoo

zoo: $(VENV)/.tests ## Compare every transformers model type with eager construction
	$(BIN)/pytest -m sweep tests/zoo

bench: $(VENV)/.tests ## Measure shardinit and its peers, and update docs/performance.md
	$(BIN)/python -m benchmarks

versions: oldest newest ## Run the suite on the oldest and the newest torch (several GB each)

oldest:
	$(MAKE) test VENV=.venv-oldest TORCH=2.11.0 PYTHON=$(OLDEST_PYTHON)

newest:
	$(MAKE) test VENV=.venv-newest TORCH=2.16.0 PYTHON=$(NEWEST_PYTHON)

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

$(VENV)/.tests: $(WITH_DEPS) $(NO_DEPS) | $(VENV)/.package
	$(PIP) torch==$(TORCH) $(addprefix -r ,$(WITH_DEPS))
	$(PIP) --no-deps $(addprefix -r ,$(NO_DEPS))
	touch $@

include native/checks.mk
