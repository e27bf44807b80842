"""The kernels of lookup, successors and block drafters compile for a GPU. This needs none."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest


def compile_all():
    import torch

    from tests.cuda.offline import compiling_for
    from tests.device.kit.launches import (
        launch_block_kernels,
        launch_lookup_kernels,
        launch_successor_kernels,
    )
    from vllm_accel.backends.cuda import CudaBackend
    from vllm_accel.drafters.successors import own

    with compiling_for(90) as kernels, mock.patch.object(own, "current_backend", CudaBackend):
        launch_lookup_kernels(torch.device("cpu"))
        launch_successor_kernels(torch.device("cpu"))
        launch_block_kernels(torch.device("cpu"))
    print("compiled", len({kernel.name for kernel in kernels if kernel.asm["cubin"]}))


@pytest.mark.extended
def test_they_compile():
    # vLLM keeps Triton without a driver only if the devices are hidden.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, "-c", f"from {__name__} import compile_all; compile_all()"],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert "compiled 9" in done.stdout, done.stderr[-3000:]
