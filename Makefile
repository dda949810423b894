# Every target sets up what it needs in .venv. To choose torch: make test TORCH=torch==2.14.1
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
PINS ?=
TESTS ?=
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(subst =,,$(TORCH))

.PHONY: demo test test-oldest lint

demo: $(INSTALLED)
	$(BIN)/python docs/demo.py

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(TESTS)

# The quick tests, on the oldest torch and transformers that pyproject.toml allows. That torch is a CUDA build of 3 GB.
test-oldest:
	$(MAKE) test VENV=.venv-oldest TORCH=torch==2.11.0 PINS=transformers==5.17.0 TESTS="tests/tensor tests/model \
		tests/kernels tests/integrations tests/checkpoint/test_compatibility.py tests/test_compiled_weights.py"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" $(PINS) --editable ".[test,lint]"
	rm -f $(VENV)/.installed-*
	touch $@
