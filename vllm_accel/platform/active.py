"""Tells a tool whether vLLM has taken one of our platforms."""

from vllm_accel.compat.version import check_vllm_version
from vllm_accel.errors import AccelError
from vllm_accel.platform.selection import DEVICES


def require_our_platform() -> str:
    """Import vLLM, and return the kind and name of its device."""
    check_vllm_version()

    import torch
    from vllm.platforms import current_platform

    name = type(current_platform).__name__
    if not any(device.platform.endswith(f".{name}") for device in DEVICES.values()):
        raise AccelError(
            f"vllm_accel is not active, and vLLM takes its {name}. It needs an NPU or a GPU, and "
            "VLLM_TARGET_DEVICE must not be cpu. With no device, put `vllm-accel simulate --` "
            "before the command."
        )
    # vLLM finds a GPU through NVML, which also answers under a driver too old for torch.
    if current_platform.is_cuda() and not torch.cuda.is_available():
        raise AccelError(
            f"torch, built for CUDA {torch.version.cuda}, cannot use the GPU. Check "
            "CUDA_VISIBLE_DEVICES, and that `nvidia-smi` shows at least that CUDA version."
        )
    return f"{current_platform.device_type}, {current_platform.get_device_name()}"
