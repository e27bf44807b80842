"""The operators around latent attention: its rotations, its cache write and its up-projection."""

from typing import Any

import torch
from torch import Tensor

from vllm_accel.simulator.dispatch import DeviceOperator
from vllm_accel.simulator.operators.cache import write_rows
from vllm_accel.simulator.operators.layers import rms_norm, rotary_mul
from vllm_accel.simulator.operators.rules import FLOATS, HALVES, Rules

_INTERLEAVE = Rules("npu_interleave_rope")
_WRITE = Rules("npu_kv_rmsnorm_rope_cache")
_MATMUL = Rules("npu_transpose_batchmatmul")
_LATENT, _ROTARY = 512, 64
_PLAIN, _SWAPPED = [0, 1, 2], [1, 0, 2]


def check_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    rules = _INTERLEAVE
    rules.dtype(HALVES, x=x)
    rules.dtype([x.dtype], cos=cos, sin=sin)
    rules.contiguous(x=x, cos=cos, sin=sin)
    rules.require(x.dim() == 4 and x.size(3) == _ROTARY, "`x` must be [B, N, S, 64]")
    shapes = [(len(x), 1, rows, _ROTARY) for rows in (1, x.size(2))]
    rules.require(
        cos.shape == sin.shape and cos.shape in shapes, "`cos` and `sin` must be [B, 1, S or 1, 64]"
    )


def interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The pairs of `x` come out as two halves."""
    return rotary_mul(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin)


def _check_write(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
    **others: Tensor | None,
) -> None:
    rules = _WRITE
    rules.simulated(cache_mode in ("PA", "PA_BNSD"), f"cache mode {cache_mode}")
    rules.simulated(all(other is None for other in others.values()), "quantisation, or a `v`,")
    rules.dtype(HALVES, kv=kv)
    rules.dtype([kv.dtype], gamma=gamma, cos=cos, sin=sin, k_cache=k_cache, ckv_cache=ckv_cache)
    rules.dtype([torch.int64], index=index)
    rules.contiguous(k_cache=k_cache, ckv_cache=ckv_cache)  # or else a copy would be written
    rules.require(
        kv.dim() == 4 and kv.shape[1::2] == (1, _LATENT + _ROTARY), "`kv` must be [B, 1, S, 576]"
    )
    rules.require(gamma.shape == (_LATENT,), "`gamma` must be [512]")
    rules.require(
        cos.shape == sin.shape == (*kv.shape[:3], _ROTARY), "`cos` and `sin` must be [B, 1, S, 64]"
    )
    rules.require(index.shape == (kv.size(0) * kv.size(2),), "`index` must be [B * S]")
    rules.require(
        k_cache.shape[2:] == (1, _ROTARY) and ckv_cache.shape == (*k_cache.shape[:3], _LATENT),
        "`k_cache` must be [blocks, block_size, 1, 64], and `ckv_cache` the same with 512",
    )


def _write(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    epsilon: float = 1e-5,
    is_output_kv: bool = False,
    **_: object,
) -> list[Tensor]:
    rotated = interleave_rope(kv[..., _LATENT:], cos, sin)
    normed = rms_norm(kv[..., :_LATENT], gamma, epsilon)[0]
    for new, cache in ((rotated, k_cache), (normed, ckv_cache)):
        write_rows(_WRITE, cache, index, new.to(kv.dtype).view(len(index), 1, -1))
    return [new if is_output_kv else new.fill_(torch.nan) for new in (rotated, normed)]


def _new_rows(kv: Tensor, *_: Tensor, **__: object) -> list[Tensor]:
    return [kv.new_empty(*kv.shape[:3], width) for width in (_ROTARY, _LATENT)]


_launch_write = DeviceOperator(
    torch.ops.npu.npu_kv_rmsnorm_rope_cache.default, _write, _check_write, _new_rows
)


def kv_rmsnorm_rope_cache(*args: Tensor, **kwargs: Any) -> tuple[Tensor, ...]:
    """The caches are written in place and returned, although the schema does not say so."""
    return (*args[5:7], *_launch_write(*args, **kwargs))


def check_transpose_batchmatmul(
    x: Tensor,
    weight: Tensor,
    *,
    perm_x1: list[int] | None = None,
    perm_x2: list[int] | None = None,
    perm_y: list[int] | None = None,
    batch_split_factor: int | None = 1,
    **others: Tensor | None,
) -> None:
    rules = _MATMUL
    plain = batch_split_factor in (None, 1) and all(other is None for other in others.values())
    rules.simulated(plain and (perm_x1 or _PLAIN) == _PLAIN, "a bias, scale, split or `perm_x1`")
    rules.require((perm_x2 or _PLAIN) == _PLAIN, f"`perm_x2` must be {_PLAIN}")
    rules.require((perm_y or _SWAPPED) == _SWAPPED, f"`perm_y` must be {_SWAPPED}")
    rules.dtype(FLOATS, input=x)
    rules.dtype([x.dtype], weight=weight)
    rules.require(
        x.dim() == weight.dim() == 3 and x.shape[::2] == weight.shape[:2],
        "`input` must be [B, M, K] and `weight` [B, K, N]",
    )
    rules.require(max(weight.shape) < 65536, "B, K and N must be under 65536")
    rules.require(weight.size(1) % 16 == weight.size(2) % 16 == 0, "K and N must divide by 16")


def transpose_batchmatmul(x: Tensor, weight: Tensor, **_: object) -> Tensor:
    return (x.float() @ weight.float()).transpose(0, 1)
