"""The CUDA platform. It stays in-tree for vLLM, which picks kernels and model code by that."""

from vllm.platforms.cuda import CudaPlatform

from vllm_accel.backends.base import DeviceBackend
from vllm_accel.backends.cuda import CudaBackend
from vllm_accel.platform.base import AccelPlatform


# vLLM chooses `CudaPlatform` from two classes when it is imported.
class AccelCudaPlatform(AccelPlatform, CudaPlatform):  # type: ignore[misc, valid-type]
    @classmethod
    def device_backend(cls) -> DeviceBackend:
        return CudaBackend()
