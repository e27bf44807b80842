"""Sets up a simulated process, a step at a time as it imports torch, torch_npu and Triton."""

import ctypes
import functools
import gc
import os
import sys
import warnings

from vllm_accel.simulator import environment

# torch's set of allocator option names: AcceleratorAllocatorConfig::getMutableKeys().
_CLAIMED_OPTIONS = "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev"
_CUDA_ALLOCATOR_OPTIONS = (
    "backend",
    "graph_capture_record_stream_reuse",
    "per_process_memory_fraction",
    "pinned_num_register_threads",
    "pinned_reserve_segment_size_mb",
    "release_lock_on_cudamalloc",
    "throw_on_cudamalloc_oom",
)


def after_torch() -> None:
    """Loads the runtime and then torch_npu, as torch would on an Ascend host."""
    import torch

    from vllm_accel.simulator import runtime

    # At Python's own threshold, collecting garbage is a tenth of the time that vLLM's import takes.
    gc.set_threshold(10_000)
    # torch_npu refuses to load beside a CUDA build of torch, in two ways.
    claimed = getattr(ctypes.CDLL("libc10.so"), _CLAIMED_OPTIONS)
    for option in _CUDA_ALLOCATOR_OPTIONS:
        runtime.acl.simReleaseAllocatorOption(claimed, option.encode())
    get_accelerator = torch._C._get_accelerator

    def no_accelerator_once(*_: object) -> torch.device:
        torch._C._get_accelerator = get_accelerator
        return torch.device("cpu")

    torch._C._get_accelerator = no_accelerator_once  # type: ignore[assignment]
    if "torch_npu" not in sys.modules:  # else it is torch_npu that is importing torch
        import torch_npu  # noqa: F401


def after_registry_manager() -> None:
    """torch_npu would look for CANN's folders, and complain on the command's standard output."""
    manager = sys.modules["torch_npu._init.registry.registry_manager"]
    manager._cann_package_check = lambda: None  # type: ignore[attr-defined]


def after_torch_npu() -> None:
    """Puts CPU kernels in place of the ones that would call CANN."""
    from vllm_accel.simulator import aten, collectives, operators

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        aten.register()
        operators.register()
    collectives.register()


def after_triton() -> None:
    from vllm_accel.simulator import triton_launch

    triton_launch.install()


def after_vllm_envs() -> None:
    """vLLM warns of each variable that starts with VLLM_ and is not in its table."""
    known = sys.modules["vllm.envs"].environment_variables
    for name in os.environ:
        if name.startswith(environment.PREFIX):
            known[name] = functools.partial(os.getenv, name)
