"""Norm, rotary and SwiGLU on torch_npu's fused operators. Importing this registers them.

Norm and rotary are providers of vLLM's IR operators, which also reaches their subclasses:
the scaled rotaries, and the norms that the Transformers backend puts in.
"""

from typing import TypedDict, Unpack

import torch
import torch_npu
from torch import Tensor
from vllm import ir
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.model_executor.layers.rotary_embedding.mrope import (
    MRotaryEmbedding,
    apply_interleaved_rope,
)

from vllm_accel.logger import logger

PROVIDER = "npu"
# What `npu_mrope` asks of the head size and the rotary size, in 16-bit types.
_ROTARY_ALIGNMENT = 32
# `npu_apply_rotary_pos_emb` takes these head sizes, and holds one token's heads on the chip.
_JOINT_ROTARY_SIZES, _JOINT_ROTARY_HEADS = (64, 128), 72


def _fits(fits: bool, layer: str) -> bool:
    if not fits:
        logger.warning_once("vllm_accel: %s does not fit its fused operator, and is slower", layer)
    return fits


def _is_plain_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    weighted = weight is not None and weight.dtype in (x.dtype, torch.float32)
    return _fits(weighted and variance_size is None, "a partial norm, or one with no weight,")


def _is_plain_add_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    return _is_plain_norm(x, weight, epsilon, variance_size)


def _is_plain_rotary(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> bool:
    aligned = head_size % _ROTARY_ALIGNMENT == cos_sin_cache.shape[-1] % _ROTARY_ALIGNMENT == 0
    plain = is_neox and aligned and positions.dim() == 1
    return _fits(plain, "an interleaved, unaligned or multi-axis rotary")


@ir.ops.rms_norm.register_impl(PROVIDER, supports_args=_is_plain_norm)
def _rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    normed: Tensor = torch_npu.npu_rms_norm(x, weight, epsilon)[0]
    return normed


@ir.ops.fused_add_rms_norm.register_impl(PROVIDER, supports_args=_is_plain_add_norm)
def _add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    if weight is not None and weight.dtype != x.dtype:
        # Qwen3.5 scales by 1 + weight, which needs float32. Only the plain operator takes that.
        residual = x + x_residual
        return torch_npu.npu_rms_norm(residual, weight, epsilon)[0], residual
    normed, _, residual = torch_npu.npu_add_rms_norm(x, x_residual, weight, epsilon)
    return normed, residual


@ir.ops.rotary_embedding.register_impl(PROVIDER, supports_args=_is_plain_rotary)
def _rotary(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    new_query, new_key = torch_npu.npu_mrope(
        positions, query.flatten(1), key.flatten(1), cos_sin_cache, head_size, rotary_mode="half"
    )
    return new_query.view(query.shape), new_key.view(key.shape)


def rotate_query_and_key(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotary as Transformers applies it: `q`, `k` are [1, N, T, D]; `cos`, `sin` [1, T, D]."""
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    # In memory the tokens come before the heads, and attention wants them so again.
    q, k = q.transpose(1, 2).contiguous(), k.transpose(1, 2).contiguous()
    fits = q.shape[3] in _JOINT_ROTARY_SIZES and q.shape[2] + k.shape[2] <= _JOINT_ROTARY_HEADS
    if fits and cos.dtype == q.dtype:
        # In place. The caller reads only the rotated tensors afterwards.
        q, k = torch_npu.npu_apply_rotary_pos_emb(q, k, cos, sin, layout="BSND")
    else:
        q, k = torch_npu.npu_rotary_mul(q, cos, sin), torch_npu.npu_rotary_mul(k, cos, sin)
    return q.transpose(1, 2), k.transpose(1, 2)


class _RotaryScaling(TypedDict, total=False):
    """The keyword-only arguments of `MRotaryEmbedding`, whose defaults stay vLLM's."""

    positions_factor: int
    scaling_factor: float | None
    beta_fast: int
    beta_slow: int
    mscale: float | None
    mscale_all_dim: float | None
    attention_factor: float | None
    truncate: bool


@MRotaryEmbedding.register_oot
class NpuMRotaryEmbedding(MRotaryEmbedding):
    """`npu_mrope` lists the sections that it takes, and Qwen3.5's are not among them.

    So each token gets its own row of cosines and sines, and the plain rotary reads those.
    """

    axes: Tensor

    def __init__(
        self,
        head_size: int,
        rotary_dim: int,
        max_position_embeddings: int,
        base: float,
        is_neox_style: bool,
        dtype: torch.dtype,
        mrope_section: list[int] | None = None,
        mrope_interleaved: bool = False,
        **scaling: Unpack[_RotaryScaling],
    ) -> None:
        super().__init__(
            head_size,
            rotary_dim,
            max_position_embeddings,
            base,
            is_neox_style,
            dtype,
            mrope_section,
            mrope_interleaved,
            **scaling,
        )
        sections = self.mrope_section or [self.rotary_dim // 2]
        if self.mrope_interleaved:
            axes = torch.arange(3)[:, None].expand(3, sum(sections))
            axes = apply_interleaved_rope(axes, sections)
        else:
            axes = torch.tensor([axis for axis, size in enumerate(sections) for _ in range(size)])
        # [rotary_dim] The axis (time, height or width) whose position turns each column.
        self.register_buffer("axes", axes.repeat(2), persistent=False)

    def forward_oot(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        table = self._match_cos_sin_cache_dtype(query)
        if positions.dim() == 2:  # [3, T]
            table = table.gather(0, positions.T.index_select(1, self.axes))
            positions = torch.arange(len(table), device=table.device)
        rotated: tuple[Tensor, Tensor] = ir.ops.rotary_embedding(
            positions, query, key, self.head_size, table, self.is_neox_style
        )
        return rotated


@RMSNormGated.register_oot
class NpuRMSNormGated(RMSNormGated):
    def forward_oot(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        plain = self.norm_before_gate and self.group_size is None and self.activation != "sigmoid"
        if z is None or not _fits(plain, "a gated norm with groups or another gate"):
            return self.forward_native(x, z)
        normed: Tensor = torch_npu.npu_rms_norm(x, self.weight, self.eps)[0]
        return normed * torch.nn.functional.silu(z)


@SiluAndMul.register_oot
class NpuSiluAndMul(SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        gated: Tensor = torch_npu.npu_swiglu(x.contiguous())
        return gated
