# What concerns GPUs. The Makefile includes this.
.PHONY: gpu gpu-wheels tritons

# Those of the oldest and the newest supported torch.
TRITONS ?= 3.6.0 3.9.0

gpu: ## Test and measure on this machine's GPUs, with the Python and torch that are already there
	PYTHON=$(PYTHON) WHEELS="$(WHEELS)" tools/check_gpu.sh

gpu-wheels: ## Download all but torch into the folder WHEELS, for `make gpu WHEELS=...` with no registry
	PYTHON=$(PYTHON) tools/download_gpu_wheels.sh "$(WHEELS)"

versions: tritons

tritons: $(VENV)/.tests ## Compile the GPU kernel with the oldest and the newest Triton (no GPU)
	set -e; for version in $(TRITONS); do \
		folder=build/triton-$$version; \
		test -d $$folder || $(PIP) --no-deps --target $$folder triton==$$version; \
		PYTHONPATH=$$folder $(BIN)/pytest tests/kernels/test_triton_compiled.py; \
	done
