"""Every Triton kernel of the CUDA backend compiles for each GPU, and fits its shared memory."""

import importlib
import pkgutil

import pytest
import torch
import triton

from tests.cuda.offline import GPUS, compiling_for
from vllm_accel.backends import cuda
from vllm_accel.selftest.cuda import models

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="needs Triton's compiler")

EXPERTS = models.QWEN3_30B_FP8._replace(kv_heads=8)  # Its attention is that of the 8B shape.
BF16_EXPERTS = EXPERTS._replace(fp8=None)


def launch_fused(sizes, dtype, rows, query_len, window=None, tree=False):
    from vllm_accel.backends.cuda.fused.decoder import FusedDecoder

    model = models.make_model(sizes, dtype, [window] * (2 if sizes.hybrid else 1), fill=False)
    FusedDecoder(model)(models.make_batch(sizes, dtype, [64] * rows, query_len, tree=tree)[0])


def launch_delta_rule():
    from vllm_accel.backends.cuda.fused import delta_net

    sizes = models.ODD_EXPERTS._replace(hybrid=True, ring=True)
    block = models.make_model(sizes, torch.bfloat16, [None] * 2, fill=False).layers[1].mixer
    qkvz, ba = (each.weight.T[:1].contiguous() for each in (block.qkvz, block.ba))
    [state] = models.make_batch(sizes, torch.bfloat16, [64], 1)[0].states
    delta_net.step(qkvz, ba, block.rule, state, 1, None)


def launch_int4(rows, dtype):
    from vllm_accel.backends.cuda import int4_kernel

    packed = int4_kernel.pack(torch.zeros(128, 512), torch.zeros(128, 4, dtype=dtype))
    x = torch.zeros(rows, 512, dtype=dtype)
    int4_kernel.int4_matmul(x, *packed, int4_kernel.new_arrivals(x.device), 128)


def launch_top_p():
    from vllm.triton_utils import HAS_TRITON

    if not HAS_TRITON:
        pytest.skip("with no GPU, vLLM loads Triton only if CUDA_VISIBLE_DEVICES is set and empty")
    from vllm_accel.backends.cuda.top_p import sample_top_p

    indices, floats = torch.zeros(1, dtype=torch.int64), torch.ones(1)
    logits = torch.zeros(1, 4096, dtype=torch.bfloat16)
    sample_top_p(logits, indices, indices, floats, indices, indices.int(), floats, False)


def kernel_names():
    modules = pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")
    return {
        name
        for module in modules
        for name, value in vars(importlib.import_module(module.name)).items()
        if isinstance(value, triton.JITFunction) and name.endswith("_kernel")
    }


def assert_fit(kernels, capability):
    limit = GPUS[capability].shared_bytes
    assert not [(k.name, k.metadata.shared) for k in kernels if k.metadata.shared > limit]


@pytest.mark.parametrize(
    "capability", [90, *(pytest.param(each, marks=pytest.mark.extended) for each in (80, 89, 100))]
)
def test_every_kernel_compiles(capability):
    with compiling_for(capability) as kernels:
        launch_fused(models.LLAMA_8B, torch.bfloat16, 1, 8, window=4096, tree=True)
        launch_fused(
            EXPERTS if capability >= 89 else BF16_EXPERTS, torch.bfloat16, 1, 8, 4096, True
        )
        launch_delta_rule()
        launch_int4(8, torch.bfloat16)
        launch_top_p()

    only_for_fp8 = set() if capability >= 89 else {"_round_kernel"}
    assert {kernel.name for kernel in kernels} == kernel_names() - only_for_fp8
    assert_fit(kernels, capability)


@pytest.mark.extended
@pytest.mark.parametrize("capability", GPUS)
def test_the_widest_tiles_compile(capability):
    with compiling_for(capability) as kernels:
        launch_fused(models.QWEN3_8B, torch.bfloat16, 2, 64, tree=True)
        launch_fused(models.LLAMA_8B, torch.bfloat16, 1, 64)
        launch_fused(models.ODD._replace(head_size=256), torch.float16, 1, 32, window=8)
        launch_fused(BF16_EXPERTS, torch.bfloat16, 32, 4)
        if capability >= 89:
            launch_fused(models.QWEN3_5_35B_FP8._replace(fp8_cache=True), torch.bfloat16, 32, 4)
            launch_fused(models.QWEN3_5_35B_FP8, torch.bfloat16, 2, 1)
            launch_fused(models.LLAMA_8B._replace(fp8="channel"), torch.bfloat16, 2, 64)
        launch_int4(64, torch.float16)

    assert_fit(kernels, capability)


@pytest.mark.extended
@pytest.mark.parametrize(("fp8", "width"), [("block", 128), (None, 64)])
def test_narrow_experts_load_no_input_before_they_wait(fp8, width):
    """Their loop has one step, so Triton would pipeline the loop around it, wait and all."""
    with compiling_for(90) as kernels:
        launch_fused(EXPERTS._replace(fp8=fp8, intermediate=width), torch.bfloat16, 8, 4)

    [down] = (kernel.asm["ttgir"] for kernel in kernels if kernel.name == "_experts_down_kernel")
    ahead, wait, _ = down.partition("griddepcontrol.wait")
    assert wait and "async_copy" not in ahead
