# Checks of the native kernel that need a build of their own. The Makefile includes this.
.PHONY: sanitize neon

ARM_CXX ?= aarch64-linux-gnu-g++
ARM_EMULATOR ?= qemu-aarch64 -L /usr/aarch64-linux-gnu

# The sanitiser holds on to freed memory, so the tests of peak memory are left out.
sanitize: $(VENV)/.tests ## Run the native tests under AddressSanitizer and UBSan (Linux, GCC)
	cmake -S . -B build/sanitize -DCMAKE_CXX_COMPILER=g++ -DSHARDINIT_SANITIZE=ON
	cmake --build build/sanitize
	cmake --install build/sanitize --prefix build/sanitize
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 NATIVE_PREFIX=build/sanitize \
	$(BIN)/python -m pytest -p tests.kernels.other_build --capture=sys -k "not mib" \
		tests/kernels/test_native.py tests/kernels/test_pins.py tests/kernels/test_hashing.py

neon: $(VENV)/.tests ## Build for 64-bit Arm and compare the bits in an emulator
	@for program in $(ARM_CXX) $(firstword $(ARM_EMULATOR)); do command -v $$program >/dev/null || { \
		echo "$$program is missing. On Debian: apt-get install g++-aarch64-linux-gnu qemu-user"; \
		exit 1; }; done
	cmake -S . -B build/neon -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_COMPILER=$(ARM_CXX) \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
	cmake --build build/neon
	$(ARM_CXX) -O1 -pthread tools/run_draws.cpp -ldl -o build/neon/run_draws
	EMULATED_COMMAND="$(ARM_EMULATOR) build/neon/run_draws build/neon/libshardinit.so" \
	EMULATED_PATHS="neon plain" $(BIN)/pytest tests/kernels/test_emulated.py

bench: $(VENV)/.peers

$(VENV)/.peers: benchmarks/requirements.txt | $(VENV)/.tests
	$(PIP) --no-deps -r $<
	touch $@
