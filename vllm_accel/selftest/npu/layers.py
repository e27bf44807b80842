"""Norms, rotary embeddings and SwiGLU, through the layers that models build."""

from itertools import product

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.llama import modeling_llama
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm, RMSNormGated
from vllm.model_executor.layers.rotary_embedding import get_rope

from vllm_accel.selftest.compare import DTYPES, case, expect_close, normal
from vllm_accel.selftest.registry import check

_WIDTH, _EPSILON = 576, 0.5


def _normed(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x.float(), [len(weight)], weight.float(), _EPSILON)


@check("every model")
def norms(device: torch.device) -> None:
    for dtype, (kind, offset) in product(DTYPES, ((RMSNorm, 0), (GemmaRMSNorm, 1))):
        x, residual = normal(2, 5, _WIDTH, dtype=dtype)
        weight = normal(_WIDTH, dtype=dtype)
        norm, scale = kind(_WIDTH, eps=_EPSILON), offset + weight.float()
        norm.weight.data = weight.to(device)
        with case(f"{kind.__name__}, {dtype}"):
            expect_close(norm(x.to(device)), _normed(x, scale))
            normed, total = norm(x.to(device), residual.to(device))
            expect_close(normed, _normed(x.float() + residual, scale))
            expect_close(total, x + residual)


@check("hybrid models such as Qwen3.5")
def gated_norm(device: torch.device) -> None:
    x, z, weight = normal(5, 2, 128), normal(5, 4, 128), normal(128)
    norm = RMSNormGated(128, _EPSILON, norm_before_gate=True, activation="silu")
    norm.weight.data = weight.to(device)
    expected = _normed(x, weight) * functional.silu(z[:, 2:].float())
    expect_close(norm(x.to(device), z.to(device)[:, 2:]), expected)


@check("every model")
def swiglu(device: torch.device) -> None:
    for dtype in DTYPES:
        x = normal(1, 5, 2 * _WIDTH, dtype=dtype)
        gate, up = x.float().chunk(2, -1)
        with case(dtype):
            expect_close(SiluAndMul()(x.to(device)), functional.silu(gate) * up)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, head_size: int) -> Tensor:
    """`x` is [T, N * head_size]. `cos` and `sin` are [T, half the rotary size]."""
    half, cos, sin = cos.shape[1], cos[:, None], sin[:, None]
    heads = x.float().unflatten(1, (-1, head_size))
    first, second, rest = heads.split([half, half, head_size - 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).flatten(1)


@check("Qwen3, expert models and drafters")
def rotary(device: torch.device) -> None:
    plain: dict[str, object] = {"rope_type": "default"}
    yarn: dict[str, object] = {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 64,
    }
    positions = torch.tensor([0, 255, 7])
    for dtype, size, parameters in product(DTYPES, (64, 128), (plain, yarn)):
        with device:
            rope = get_rope(size, 256, rope_parameters=parameters, dtype=dtype)
        cos, sin = rope.cos_sin_cache.cpu().float()[positions].chunk(2, 1)
        # Strided, as after a fused projection.
        inputs = normal(3, 4 * size, dtype=dtype).to(device).split([2 * size, size, size], 1)[:2]
        expected = [_rotated(x.cpu(), cos, sin, size) for x in inputs]
        with case(f"{parameters}, {dtype}, head size {size}"):
            for actual, wanted in zip(rope(positions.to(device), *inputs), expected, strict=True):
                expect_close(actual, wanted)


@check("Qwen3.5 and other models with M-RoPE")
def multimodal_rotary(device: torch.device) -> None:
    positions = torch.tensor([[0, 9, 200], [3, 255, 200], [80, 1, 200]])  # time, height, width
    for interleaved in (True, False):
        parameters = {"rope_type": "default", "rope_theta": 10.0, "partial_rotary_factor": 0.25}
        parameters |= {"mrope_section": [11, 11, 10], "mrope_interleaved": interleaved}
        with device:
            rope = get_rope(256, 256, rope_parameters=parameters, dtype=torch.bfloat16)
        axes = torch.arange(32) % 3 if interleaved else torch.arange(32) // 11
        angles = positions[axes].T * 10.0 ** (-torch.arange(32) / 32)
        inputs = normal(3, 512), normal(3, 256)
        with case(f"interleaved sections: {interleaved}"):
            results = rope(positions.to(device), *(x.to(device) for x in inputs))
            for actual, x in zip(results, inputs, strict=True):
                expect_close(actual, _rotated(x, angles.cos(), angles.sin(), 256))


@check("Llama and Qwen2, which vLLM runs through Transformers")
def transformers_rotary(device: torch.device) -> None:
    """YaRN scales cosines above 1, which is beyond the operator's documented range."""
    angles = torch.randn(1, 5, 32).repeat(1, 1, 2)
    for dtype, scale in product(DTYPES, (1.0, 1.3)):
        inputs = [normal(1, 5, heads, 64, dtype=dtype).transpose(1, 2) for heads in (4, 2)]
        inputs += [(scale * angles.cos()).to(dtype), (scale * angles.sin()).to(dtype)]
        expected = modeling_llama.apply_rotary_pos_emb(*(x.float() for x in inputs))
        with case(f"{dtype}, cosines up to {scale}"):
            results = modeling_llama.apply_rotary_pos_emb(*(x.to(device) for x in inputs))
            for actual, wanted in zip(results, expected, strict=True):
                expect_close(actual, wanted)
