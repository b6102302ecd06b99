PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling every module ahead takes minutes, and most are never imported. So Python must keep what it compiles.
PIP := $(BIN)/pip install --no-compile -c constraints.txt
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup build wheel demo test test-long check-generated lint bench gpu-check

setup: $(VENV)/.installed

# The package alone, which is all that the demo needs.
$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -e .
	touch $@

$(VENV)/.installed: pyproject.toml constraints.txt tests/without_dependencies.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --quiet -e '.[dev]'
	$(PIP) --quiet --no-deps -r tests/without_dependencies.txt
	$(PIP) --quiet --no-deps --upgrade --target $(VENV)/for-timm torchvision
	touch $@ $(VENV)/.base

build: setup
	$(BIN)/optdsl build specs/*.opt specs/runtime/*.opt
	$(BIN)/python docs/catalogue.py

# A wheel in dist/ that needs no C compiler. It is made from a copy, so that the checkout goes on compiling its own.
WHEEL_SPECS ?= specs/*.opt
DIST ?= dist
wheel: setup
	copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && \
	cp -R README.md pyproject.toml hatch_build.py .gitignore generated grammars optdsl specs templates "$$copy" && \
	(cd "$$copy" && $(abspath $(BIN))/python -m optdsl build --kernels $(WHEEL_SPECS)) && \
	$(BIN)/python -m build --wheel --no-isolation --outdir $(DIST) "$$copy"

demo: $(VENV)/.base
	$(BIN)/optdsl build specs/adafactor.opt
	$(BIN)/python -m examples.demo

test: setup
	$(BIN)/pytest -q -n auto --dist worksteal

# The tests that are too long or too large for CI, and a deeper random search. It needs about 12 GB of memory.
test-long: setup
	DS_BUILD_OPS=0 $(PIP) --quiet -e '.[long]'
	OPTDSL_SEARCH=long $(BIN)/pytest -q --slow

check-generated: setup
	$(BIN)/optdsl build specs/*.opt specs/runtime/*.opt --check

lint: check-generated
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/optdsl fmt --check specs
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(PIP) --quiet -e '.[bench]'
	$(BIN)/python -m benchmarks.steps --compile --out docs/step-times.md

# STAGES="clipping muon" runs only those, and keeps the others' results in REPORT. STAGES=--list lists them.
# With GPU_PYTHON=python3 it uses an environment that already has a GPU build of torch.
GPU_PYTHON ?= $(BIN)/python
REPORT ?= reports/gpu-check.md
gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),setup)
	PYTHONPATH=.:generated:$$PYTHONPATH exec $(GPU_PYTHON) -m benchmarks.gpu_check --report "$(REPORT)" $(STAGES)
