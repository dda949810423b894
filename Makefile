# Every target sets up what it needs in .venv. To choose torch: make test TORCH=torch==2.14.1
PYTHON ?= python3
ifndef TORCH
TORCH := torch==2.13.0
# A CPU build has no NVRTC. Register use is checked with the release that the CUDA build ships.
PINS ?= "nvidia-cuda-nvrtc==13.0.*; sys_platform != 'darwin'"
endif
VENV ?= .venv
TESTS ?=
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(subst =,,$(TORCH))
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
QUICK_TESTS := tests/tensor tests/model tests/kernels tests/integrations tests/offload tests/compat \
	tests/names tests/generation tests/compile/test_compiled_weights.py tests/checkpoint/test_compatibility.py \
	tests/checkpoint/test_pickles.py tests/checkpoint/test_fuzzing.py

.PHONY: demo test test-sweep test-oldest test-newest test-nvrtc lint

demo: $(INSTALLED)
	$(BIN)/python docs/demo.py

# Each core already has a worker. With more threads they would spend their time waiting for each other.
test test-newest: export OMP_NUM_THREADS := 1

test: $(INSTALLED)
	$(BIN)/python $(PYTEST) $(TESTS)

# `make test` takes a seeded sample of each long sweep: the tilings for every GPU, the planted bugs, and torch's ops.
test-sweep:
	SWEEP=all $(MAKE) test TESTS="$$(grep --recursive --files-with-matches --include 'test_*.py' sweeps tests | xargs)"

# The quick tests, on the oldest releases that pyproject.toml allows. That torch is a CUDA build of 3 GB.
test-oldest:
	SWEEP=1 $(MAKE) test VENV=.venv-oldest TORCH=torch==2.11.0 PINS="transformers==5.17.0 diffusers==0.43.0" \
		TESTS="$(or $(TESTS),$(QUICK_TESTS))"

# The quick tests, on the newest releases. PIP_CONSTRAINT takes the place of any cap in pip's own configuration.
test-newest:
	$(PYTHON) -m venv .venv-newest
	PIP_CONSTRAINT=requirements-newest.txt .venv-newest/bin/python -m pip install --quiet --upgrade \
		--requirement requirements-newest.txt --editable ".[test]"
	@.venv-newest/bin/python -c "import torch; print('Testing on torch', torch.__version__)"
	SWEEP=2 .venv-newest/bin/python $(PYTEST) $(or $(TESTS),$(QUICK_TESTS))

# Compiles the kernels with the oldest and the newest NVRTC that torch's wheels ship, each with its own bindings.
test-nvrtc: $(INSTALLED)
	$(call with_nvrtc,12.6,nvidia-cuda-nvrtc-cu12,12.9)
	$(call with_nvrtc,13.2,nvidia-cuda-nvrtc,13.2)

define with_nvrtc
	test -d $(VENV)/nvrtc-$(1) || \
		$(BIN)/python -m pip install --quiet --target $(VENV)/nvrtc-$(1) "$(2)==$(1).*" "cuda-bindings==$(3).*"
	EXPECTED_NVRTC=$(1) PYTHONPATH=$(VENV)/nvrtc-$(1) LD_PRELOAD=$$(ls $(VENV)/nvrtc-$(1)/nvidia/*/lib/libnvrtc.so.*) \
		$(BIN)/python -m pytest tests/contract/test_compilers.py
endef

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" $(PINS) --editable ".[test,lint]"
	rm -f $(VENV)/.installed-*
	touch $@
