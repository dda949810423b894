# Every target sets up what it needs in .venv. To choose torch: make test TORCH=torch==2.14.1
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
PINS ?=
TESTS ?=
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(subst =,,$(TORCH))

.PHONY: demo test test-oldest test-nvrtc lint

demo: $(INSTALLED)
	$(BIN)/python docs/demo.py

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(TESTS)

# The quick tests, on the oldest torch and transformers that pyproject.toml allows. That torch is a CUDA build of 3 GB.
test-oldest:
	$(MAKE) test VENV=.venv-oldest TORCH=torch==2.11.0 PINS=transformers==5.17.0 TESTS="tests/tensor tests/model \
		tests/kernels tests/integrations tests/checkpoint/test_compatibility.py tests/test_compiled_weights.py"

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
