"""Lets a process with no driver build the configuration that it would have on a GPU.

vLLM's CUDA platform loads its kernels as it is imported, and asks the driver about the card.
Nothing can run in such a process.
"""

import os
import sys
from pkgutil import resolve_name
from types import ModuleType


def stub_cuda_libraries() -> None:
    import torch

    flash = ("vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C")
    for library in ("_C_stable_libtorch", "_flashmla_C", "_flashmla_extension_C", *flash):
        sys.modules[f"vllm.{library}"] = ModuleType(library)
    for op in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(torch.ops._C, f"cutlass_{op}", lambda capability: True)


def pose_as_gpu(
    platform: str, name: str, capability: tuple[int, int], memory_bytes: int, count: int
) -> None:
    """Call it before vLLM is imported. `platform` is the import path of the class to extend."""
    # Otherwise vLLM finds no driver and imports a placeholder for Triton, which some models reject.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    stub_cuda_libraries()
    # Some models' modules import the compiler's passes, which look up the kernels.
    passes = ModuleType("vllm.compilation.passes.pass_manager")
    vars(passes)["PostGradPassManager"] = object
    sys.modules[passes.__name__] = passes
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability

    answers = {
        "get_device_capability": DeviceCapability(*capability),
        "get_device_name": name,
        "get_device_total_memory": memory_bytes,
        "device_count": count,
        "is_cumem_allocator_available": True,
        "import_kernels": None,
    }
    methods = {key: _answering(answer) for key, answer in answers.items()}
    posed = type("PosedPlatform", (resolve_name(platform),), methods)
    vllm.platforms._current_platform = posed()


def _answering(answer: object) -> object:
    return classmethod(lambda *args, **kwargs: answer)
