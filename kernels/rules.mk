# Included by the Makefile, which defines PYTHON and the *_READY prerequisites.
NVCC ?= nvcc
KERNEL_ARCHITECTURES ?= 75 80 90
KERNEL_CHECKS := $(foreach architecture,$(KERNEL_ARCHITECTURES),\
	$(patsubst kernels/%.cu,build/kernels/sm_$(architecture)/%.cubin,$(wildcard kernels/*.cu)))

.PHONY: check-kernels emulator gpu-check gpu-rehearsal late-check

# Compiles each kernel for each card. Any warning fails, and so does a spill or any other use of local memory.
check-kernels: $(KERNEL_CHECKS)

.SECONDEXPANSION:
build/kernels/%.cubin: kernels/$$(notdir $$*).cu $(wildcard kernels/*.cuh kernels/*.h src/*.h) kernels/rules.mk
	@mkdir -p $(@D)
	$(NVCC) -std=c++17 -O3 -fmad=false -Werror all-warnings -arch=$(*D) -cubin $< -o $@ \
		-Xptxas --verbose,--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error

# The script builds for itself, so that a failure to build is in its report. It needs no network once the
# environment exists.
gpu-check: $(DEV_READY)
	$(PYTHON) bench/gpu_check.py

emulator: $(RUN_READY)
	$(PYTHON) tests/emulator/build.py module

gpu-rehearsal: $(DEV_READY) build
	OMP_NUM_THREADS=1 $(PYTHON) bench/gpu_check.py --rehearse $(PARTS)

# The other files of tests/training train whole models for many steps, which takes the emulator hours.
LATE_TESTS ?= allocator cached_tables chains closed_forms derived executor hazards hooks models report sharing tied
late-check: $(DEV_READY)
	OMP_NUM_THREADS=1 tests/emulator/run -m pytest -q -n 2 --dist worksteal --late \
		$(LATE_TESTS:%=tests/training/test_%.py)
