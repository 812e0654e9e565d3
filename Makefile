# Each target sets up what it needs in .venv. To use an environment of your own, which has the `dev` extra
# installed, give PYTHON=its python.
VENV := .venv
ifndef PYTHON
PYTHON := $(CURDIR)/$(VENV)/bin/python
RUN_READY := $(VENV)/demo.done
DEV_READY := $(VENV)/dev.done
endif
export PYTHON
# pip compiles no bytecode below, since few modules are ever imported. Python must then keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE
TORCH ?= torch
NATIVE = $(shell find src kernels tests bench -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test slow-check lint format build gradient-sweep generated-models torch-check package-check
demo: $(RUN_READY) build
	$(PYTHON) -m comet demo

test: $(DEV_READY) build
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n 2 --dist worksteal
	OMP_NUM_THREADS=1 tests/emulator/run -m pytest -q -n 2 --dist worksteal tests/codec tests/cuda tests/format

slow-check: $(DEV_READY) build
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n 2 --dist worksteal -m slow

lint: $(DEV_READY)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(dir $(PYTHON))clang-format --dry-run --Werror $(NATIVE)

format: $(DEV_READY)
	$(PYTHON) -m ruff check --fix-only
	$(PYTHON) -m ruff format
	$(dir $(PYTHON))clang-format -i $(NATIVE)

gradient-sweep: $(DEV_READY) build
	OMP_NUM_THREADS=1 $(PYTHON) bench/gradient_sweep.py

generated-models: $(DEV_READY) build
	OMP_NUM_THREADS=1 $(PYTHON) -m tests.generated 0 999

# The oldest release that is supported, the one that the figures are from, and the newest.
TORCHES ?= 2.11 2.14 newest
MARKS ?= slow or not slow
torch-check: $(TORCHES:%=build/torch-%/ready) build
	for version in $(TORCHES); do \
		OMP_NUM_THREADS=1 TORCHINDUCTOR_CACHE_DIR=$(CURDIR)/build/torch-$$version/inductor \
			build/torch-$$version/bin/python -m pytest -q -n 2 --dist worksteal -m '$(MARKS)' \
			tests/training tests/offload tests/integrations || exit; \
	done

# The extension does not link torch, so the one build serves them all.
build/torch-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --upgrade '$(if $(filter newest,$*),torch,torch==$*.*)' numpy rich \
		xxhash pytest pytest-xdist hypothesis transformers accelerate peft trl lightning deepspeed pillow
	touch $@

package-check:
	tests/package/check.sh

build: $(RUN_READY)
	$(PYTHON) setup.py --quiet build_ext --inplace

$(VENV)/demo.done: pyproject.toml
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --no-compile '$(TORCH)' 'setuptools>=70' pybind11 ninja
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m pip install --quiet --no-build-isolation --editable .
	touch $@

$(VENV)/dev.done: $(VENV)/demo.done
	$(PYTHON) -m pip install --quiet --no-compile --no-build-isolation --editable '.[dev]'
	touch $@

-include kernels/rules.mk
-include tests/fuzz/rules.mk
