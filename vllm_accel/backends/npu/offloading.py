"""Copies cache blocks between an NPU and the host, for vLLM's `OffloadingConnector`."""

import ctypes
from collections.abc import Sequence
from functools import cache, partial

from torch import Tensor
from torch_npu import npu
from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.engines.torch import TorchCopyEngine, TorchEngineConfig
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

from vllm_accel.errors import AccelError

_HOST_TO_DEVICE, _DEVICE_TO_HOST = 1, 2  # `aclrtMemcpyKind`


class NpuRuntime(DeviceRuntime):
    """Each rank has pinned tensors of its own."""

    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(
        self, *, device_to_cpu: bool, host_memory_is_pinned: bool, page_sizes: Sequence[int]
    ) -> TorchCopyEngine:
        if not host_memory_is_pinned:
            raise AccelError(
                "KV offloading needs pinned host memory, which vLLM has turned off here. Leave "
                "--kv-offloading-size out."
            )
        kind = _DEVICE_TO_HOST if device_to_cpu else _HOST_TO_DEVICE
        config = TorchEngineConfig(device_module=npu, copy_fn=partial(_copy, kind))
        return TorchCopyEngine(config, device_to_cpu=device_to_cpu)


@cache
def register_runtime() -> None:
    DeviceRuntimeFactory.register(PlatformEnum.OOT, __name__, NpuRuntime.__name__)


def _copy(
    kind: int, sources: Tensor, targets: Tensor, sizes: Tensor, is_src_access_order_any: bool
) -> None:
    """vLLM gives addresses, which torch has no copy for. They go to the current stream."""
    # Asking for the handle drains torch_npu's launch queue, so earlier waits come first.
    stream = npu.current_stream().npu_stream
    for source, target, size in zip(
        sources.tolist(), targets.tolist(), sizes.tolist(), strict=True
    ):
        if status := _runtime().aclrtMemcpyAsync(target, size, source, size, kind, stream):
            raise RuntimeError(f"aclrtMemcpyAsync failed with error {status}.")


@cache
def _runtime() -> ctypes.CDLL:
    """CANN's runtime, which torch_npu has loaded."""
    library, address, size = ctypes.CDLL("libascendcl.so"), ctypes.c_void_p, ctypes.c_size_t
    library.aclrtMemcpyAsync.argtypes = [address, size, address, size, ctypes.c_int, address]
    return library
