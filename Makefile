PYTHON ?= python3
BIN := .venv/bin
CONDA := $(firstword $(foreach c,micromamba mamba conda,$(shell command -v $(c))))
SYSTEM_POCL := $(shell grep -il pocl /etc/OpenCL/vendors/*.icd 2>/dev/null)
# On all cores and without the packages' own tests, this is quicker than pip's compiling.
COMPILE := $(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib hetsched || true
DAEMON_TESTS := $(addprefix tests/,broker cluster commands daemon report cli/test_demo.py opencl/test_gpus.py)
GENERATOR_TESTS := tests/routines tests/tuning
PLATFORM_TESTS := tests/opencl_platform tests/test_docs.py

.PHONY: demo test test-generators test-daemon test-platform test-system test-rusticl test-sanitizer test-users test-browser test-slurm bench setup second-runtime

demo: setup
	$(BIN)/hetsched demo

test: setup .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist loadgroup $(addprefix --ignore ,$(GENERATOR_TESTS) $(DAEMON_TESTS) $(PLATFORM_TESTS))

# These compile hundreds of variants.
test-generators: setup .venv/tools
	$(BIN)/pytest -q -n 2 --dist loadgroup $(GENERATOR_TESTS)

# These start daemons and Dask's servers. They mostly wait, so a third worker pays.
test-daemon: setup .venv/tools
	$(BIN)/pytest -q -n 3 --dist loadgroup $(DAEMON_TESTS)

# Whole programs on the platform, and the manual's examples.
test-platform: setup .venv/tools
	$(BIN)/pytest -q -n 2 --dist loadgroup $(PLATFORM_TESTS)

# Needs the system's PoCL, its loader, Khronos's headers, Clang and Oclgrind.
test-system: setup .venv/tools
	$(BIN)/pytest -q -n 2 -m system
	$(BIN)/pytest -q -n 2 --dist loadgroup tests/execution/test_splitting.py \
	  tests/opencl_platform/test_platform.py tests/opencl_platform/test_sharing.py \
	  tests/variants/test_meaning.py tests/test_differential.py

# Needs Mesa's OpenCL driver (mesa-opencl-icd). It calls itself a GPU, and has no doubles.
test-rusticl: setup .venv/tools
	RUSTICL_ENABLE=llvmpipe RUSTICL_DEVICE_TYPE=gpu TEST_DEVICE=rusticl \
	  $(BIN)/pytest -q -n 2 --dist loadgroup tests/runtime tests/execution tests/memory

# Needs GCC with its sanitizers.
test-sanitizer: setup .venv/tools
	$(BIN)/pytest -q -n 2 -m sanitizer tests/opencl_platform

# Needs root, to act as several users and to fill a small disk.
test-users: setup .venv/tools
	$(BIN)/pytest -q -m root tests/daemon tests/commands

# Needs Chromium.
test-browser: setup .venv/tools
	$(BIN)/pytest -q -n 2 -m browser

# Needs root, to install Slurm and to start it in a network of its own. They mostly wait.
test-slurm: setup .venv/tools
	.ci/install slurm-wlm slurmdbd munge mariadb-server iproute2
	.ci/apart $(BIN)/pytest -q -n 4 -m slurm tests/slurm

bench: setup .venv/tools
	$(BIN)/python -m benchmarks.measure $(WITH)

setup: .venv/installed second-runtime

.venv/installed: pyproject.toml $(shell find native -name "*.[ch]")
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("hetsched needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[cpu]'
	$(COMPILE)
	touch $@

.venv/tools: .venv/installed
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	$(COMPILE)
	touch $@

# A second runtime is optional, so failing to get one is not an error.
second-runtime: .venv/installed
ifeq ($(SYSTEM_POCL),)
ifneq ($(CONDA),)
	@test -e .pocl/etc/OpenCL/vendors/pocl.icd || \
	  "$(CONDA)" create --yes --quiet --prefix "$(CURDIR)/.pocl" --override-channels -c conda-forge pocl-cpu || true
endif
	@if test -e .pocl/etc/OpenCL/vendors/pocl.icd; then \
	  mkdir -p .venv/etc/OpenCL/vendors && cp .pocl/etc/OpenCL/vendors/pocl.icd .venv/etc/OpenCL/vendors/; \
	else \
	  echo "Carrying on without PoCL. For a second runtime, install your system's PoCL package" \
	       "(pocl-opencl-icd on Debian and Ubuntu) or put micromamba on PATH." >&2; \
	fi
endif
