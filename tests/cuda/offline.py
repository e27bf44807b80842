"""Compiles the kernels that a piece of code launches, for a GPU that is not there."""

import contextlib
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from vllm_accel.backends.cuda import hardware

# By compute capability: an A100, an L40S, an H100 and a B200.
GPUS = {
    80: hardware.Gpu(80, 108, 163 * 1024),
    89: hardware.Gpu(89, 142, 99 * 1024),
    90: hardware.Gpu(90, 132, 227 * 1024),
    100: hardware.Gpu(100, 148, 227 * 1024),
}


@contextlib.contextmanager
def compiling_for(capability):
    """Inside, a launch compiles its kernel and runs nothing. Yields the compiled kernels."""
    kernels, run = [], JITFunction.run
    absent = mock.Mock()
    absent.get_current_device.return_value = f"sm_{capability}"  # the key of Triton's own caches
    absent.get_current_target.return_value = GPUTarget("cuda", capability, 32)

    def compile_only(kernel, *args, warmup, **options):
        kernels.append(run(kernel, *args, warmup=True, **options))

    with (
        mock.patch.object(driver, "_active", absent),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(hardware, "describe", lambda _: GPUS[capability]),
    ):
        yield kernels
