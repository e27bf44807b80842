# `make serve` and `make test` work on a fresh machine with python3, g++ and make.

PYTHON ?= python3
PORT ?= 8000
BIN := $(CURDIR)/.venv/bin
UV := $(BIN)/uv
INSTALL := $(UV) pip install --python
PYTEST := $(BIN)/python -m pytest
SIMULATE := $(BIN)/vllm-accel simulate --
# Every Triton launch of the simulated engines, for tests/ascend to lower.
LAUNCHES := $(CURDIR)/build/triton-launches.jsonl

export PATH := $(BIN):$(PATH)
# Without bytecode, each process spends half a minute compiling torch and vLLM.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup doctor serve test lint test-unit test-host test-simulated test-device
.NOTPARALLEL:

setup: .venv/.ready .venv-ascend/.ready

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.ready: pyproject.toml setup.py $(wildcard csrc/*/*) | $(UV)
ifneq ($(shell command -v npu-smi),)
# torch_npu needs a torch without CUDA, and triton-ascend owns the `triton` package.
	echo triton > .venv/excluded.txt
	$(INSTALL) .venv --torch-backend cpu --excludes .venv/excluded.txt \
		--reinstall-package vllm-accel --editable '.[dev,npu]' triton-ascend
else
	$(INSTALL) .venv --reinstall-package vllm-accel --editable '.[dev]'
# Without CANN, torch_npu breaks `import torch`. So it goes where only the simulator looks.
	$(INSTALL) .venv --no-deps --target .venv/share/vllm-accel/torch-npu torch-npu==2.14.0
endif
	touch $@

# Huawei's Triton compiler replaces the `triton` package, and has no wheels for newer Pythons.
.venv-ascend/.ready: | $(UV)
	$(UV) venv --allow-existing --python 3.11 .venv-ascend
	$(INSTALL) .venv-ascend triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11 setuptools
	touch $@

doctor: .venv/.ready
	$(if $(filter simulator,$(DEVICE)),$(SIMULATE)) $(BIN)/vllm-accel doctor \
		$(addprefix --device ,$(DEVICE:simulator=npu))

serve: .venv/.ready
	@exec examples/serve.sh $(PORT)

test: setup lint test-host test-simulated

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-unit: .venv/.ready
	$(PYTEST) tests/unit

NEED_AN_NPU := tests/npu $(wildcard tests/contract/test_torch_npu*.py)

test-host: .venv/.ready
	$(PYTEST) $(addprefix --ignore=,$(NEED_AN_NPU) tests/simulator tests/device tests/ascend) \
		-n 2 --dist loadfile

test-simulated: export VLLM_ACCEL_SIM_TRITON_LOG := $(LAUNCHES)
test-simulated: setup
	mkdir -p build && rm -f $(LAUNCHES)
	$(BIN)/vllm-accel simulate --devices 2 -- $(PYTEST) tests/simulator
	$(SIMULATE) $(PYTEST) $(NEED_AN_NPU)
	$(MAKE) test-device DEVICE=simulator
	VLLM_ACCEL_SIM_TRITON_LOG= VLLM_ACCEL_ENGINE_LAUNCHES=$(LAUNCHES) \
		$(SIMULATE) $(PYTEST) tests/ascend

# How many engines run side by side. They start on the CPU, and a GPU has room for all.
JOBS_cuda := auto
JOBS_npu := 0
JOBS_simulator := 2
JOBS ?= $(JOBS_$(DEVICE))

test-device: .venv/.ready
	$(if $(JOBS_$(DEVICE)),,$(error Give DEVICE=cuda, DEVICE=npu or DEVICE=simulator))
	$(if $(filter simulator,$(DEVICE)),$(SIMULATE)) $(PYTEST) tests/device --device $(DEVICE) \
		-n $(JOBS) --maxprocesses 13 --dist loadfile --engine-logs build/engine-logs
