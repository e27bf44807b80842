# `make serve` and `make test` work on a fresh machine with python3, g++ and make.

PYTHON ?= python3
PORT ?= 8000
# Not empty to install for an Ascend host.
ASCEND ?= $(shell command -v npu-smi)
TRITON_ASCEND ?= triton-ascend==3.2.0
# Empty to take torch from your own package index, and not from PyTorch's.
TORCH_BACKEND ?= cpu
BIN := $(CURDIR)/.venv/bin
UV := $(BIN)/uv
INSTALL := $(UV) pip install --python
PYTEST := $(BIN)/python -m pytest
QUICK := -m "not extended"
SIMULATE := $(BIN)/vllm-accel simulate --
SIMULATE_TWO := $(BIN)/vllm-accel simulate --devices 2 --
# No stage keeps two cores busy to its end, so they run in pairs. Each prints once it is done.
IN_PAIRS := --no-print-directory --jobs=2 --output-sync=line
# Every Triton launch of the simulated engines, for tests/ascend to lower.
LAUNCHES := $(CURDIR)/build/triton-launches.jsonl

export PATH := $(BIN):$(PATH)
# Without bytecode, each process spends half a minute compiling torch and vLLM.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup doctor serve check test lint test-unit test-host test-simulated test-extended test-device
.PHONY: no-launches simulated-engines npu-backend simulator-and-kernels lowering try-vllm

setup: .venv/.ready .venv-ascend/.ready

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.ready: pyproject.toml setup.py $(wildcard csrc/*/*) | $(UV)
ifneq ($(ASCEND),)
# torch_npu needs a torch without CUDA, and triton-ascend owns the `triton` package.
	echo triton > .venv/excluded.txt
	$(INSTALL) .venv $(addprefix --torch-backend ,$(TORCH_BACKEND)) --excludes .venv/excluded.txt \
		--reinstall-package vllm-accel --editable '.[dev,npu]' $(TRITON_ASCEND)
else
	$(INSTALL) .venv --reinstall-package vllm-accel --editable '.[dev]'
# Without CANN, torch_npu breaks `import torch`. So it goes where only the simulator looks.
	$(INSTALL) .venv --no-deps --target .venv/share/vllm-accel/torch-npu torch-npu==2.14.0
endif
	touch $@

# Huawei's Triton compiler replaces the `triton` package, and has no wheels for newer Pythons.
.venv-ascend/.ready: | $(UV)
	$(UV) venv --allow-existing --python 3.11 .venv-ascend
	$(INSTALL) .venv-ascend $(TRITON_ASCEND) ascendnpu-ir==1.2.0 pybind11 setuptools
	touch $@

doctor: .venv/.ready
	$(if $(filter simulator,$(DEVICE)),$(SIMULATE)) $(BIN)/vllm-accel doctor \
		$(addprefix --device ,$(DEVICE:simulator=npu))

serve: .venv/.ready
	@exec examples/serve.sh $(PORT)

check: .venv/.ready
	$(MAKE) $(IN_PAIRS) lint test-unit

# The engines take longest, so they go first and the rest runs beside them. make would start them
# last if they had a prerequisite to run, so the line before runs those. The lowering can keep
# both cores busy, so it goes last.
test:
	$(MAKE) $(IN_PAIRS) setup no-launches
	$(MAKE) $(IN_PAIRS) simulated-engines npu-backend lint test-host simulator-and-kernels lowering

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-unit: .venv/.ready
	$(PYTEST) tests/unit $(QUICK)

NEED_AN_NPU := tests/npu tests/contract/test_vllm_overrides.py \
	$(wildcard tests/contract/test_torch_npu*.py)

test-host: .venv/.ready
	$(PYTEST) $(addprefix --ignore=,$(NEED_AN_NPU) tests/simulator tests/device tests/ascend) \
		--ignore=tests/cuda $(QUICK)
	CUDA_VISIBLE_DEVICES= $(PYTEST) tests/cuda/test_compilation.py $(QUICK)
	CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 $(PYTEST) tests/cuda $(QUICK)

test-simulated: setup no-launches
	$(MAKE) $(IN_PAIRS) simulated-engines npu-backend simulator-and-kernels lowering

RECORD := VLLM_ACCEL_SIM_TRITON_LOG=$(LAUNCHES)
# With more processes than cores, torch's threads would spin while they wait for each other.
test-host simulated-engines npu-backend simulator-and-kernels lowering test-extended: \
	export OMP_NUM_THREADS := 1

no-launches: .venv/.ready
	mkdir -p build && rm -f $(LAUNCHES)

# Another stage has the other core, and each further process would import vLLM again.
simulated-engines: .venv/.ready
	$(RECORD) $(MAKE) --no-print-directory test-device DEVICE=simulator JOBS=0

npu-backend: .venv/.ready
	$(RECORD) $(SIMULATE) $(PYTEST) $(NEED_AN_NPU) $(QUICK)

simulator-and-kernels: setup
	$(SIMULATE) $(PYTEST) tests/ascend $(QUICK) -k "not engines_launched"
	$(SIMULATE_TWO) $(PYTEST) tests/simulator $(QUICK)

LOWER := VLLM_ACCEL_ENGINE_LAUNCHES=$(LAUNCHES) $(SIMULATE) $(PYTEST) tests/ascend -k engines_launched

# It compiles the Triton launches that its prerequisites record.
lowering: simulated-engines npu-backend
	$(LOWER) $(QUICK)

test-extended: setup no-launches
	$(RECORD) $(SIMULATE_TWO) $(PYTEST) tests -m extended --device simulator $(SIDE_BY_SIDE) -n 2 \
		--ignore=tests/cuda
	CUDA_VISIBLE_DEVICES= $(PYTEST) tests/cuda -m extended
# `make test` lowers one variant of each kernel that it launches. The others are lowered here.
	$(MAKE) $(IN_PAIRS) simulated-engines npu-backend
	$(LOWER) -m extended

try-vllm: | $(UV)
	$(if $(VERSION),,$(error Give a release of vLLM, such as VERSION=0.37.0, or VERSION=latest))
	PYTHON=$(PYTHON) tests/try_vllm.sh $(VERSION)

# How many engines run side by side. They start on the CPU, and a GPU has room for all.
JOBS_cuda := auto
JOBS_npu := 0
JOBS_simulator := 2
JOBS ?= $(JOBS_$(DEVICE))
SIDE_BY_SIDE := --dist loadfile --no-loadscope-reorder --engine-logs=build/engine-logs

test-device: .venv/.ready
	$(if $(JOBS_$(DEVICE)),,$(error Give DEVICE=cuda, DEVICE=npu or DEVICE=simulator))
	$(if $(filter simulator,$(DEVICE)),$(SIMULATE_TWO) $(PYTEST) $(QUICK),$(PYTEST)) \
		tests/device --device $(DEVICE) $(SIDE_BY_SIDE) -n $(JOBS) --maxprocesses 13
# An engine that sizes its own cache needs the whole card.
ifeq ($(DEVICE),cuda)
	$(PYTEST) tests/device/test_default_start.py --device cuda --engine-logs=build/engine-logs
endif
