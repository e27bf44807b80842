"""Norms, rotary embedding and SwiGLU. Each computes in fp32 and is rounded once, when stored."""

import torch
from torch import Tensor

from vllm_accel.simulator.operators.rules import FLOATS, INDICES, Rules

_RMS_NORM = Rules("npu_rms_norm", beta=True)
_ADD_RMS_NORM = Rules("npu_add_rms_norm")
_APPLY_ROTARY = Rules("npu_apply_rotary_pos_emb")
_MROPE = Rules("npu_mrope")
_ROTARY_MUL = Rules("npu_rotary_mul")
_SWIGLU = Rules("npu_swiglu", beta=True)


def check_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> None:
    rules = _RMS_NORM
    rules.dtype(FLOATS, input=x)
    rules.dtype({x.dtype, torch.float32}, gamma=gamma)
    rules.require(2 <= x.dim() <= 8, "`input` must have 2 to 8 dimensions")
    rules.require(x.shape[-gamma.dim() :] == gamma.shape, "`gamma` must match the last dimensions")


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    x = x.float()
    rstd = x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True).add_(epsilon).rsqrt_()
    return x * rstd * gamma, rstd


def check_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> None:
    rules = _ADD_RMS_NORM
    rules.dtype(FLOATS, x1=x1)
    rules.dtype([x1.dtype], x2=x2, gamma=gamma)
    rules.require(x1.numel() and 1 <= x1.dim() <= 8, "`x1` must have 1 to 8 dimensions, none empty")
    rules.require(x1.shape == x2.shape, "`x1` and `x2` must have one shape")
    rules.require(x1.shape[-gamma.dim() :] == gamma.shape, "`gamma` must match the last dimensions")


def add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    total = x1.float() + x2
    return *rms_norm(total, gamma, epsilon), total


def check_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: list[int] | None = None,
    rotary_mode: str | None = "half",
    cache_mode: str | None = "default",
) -> None:
    rules = _MROPE
    rules.simulated(not any(mrope_section or ()), "a multimodal `mrope_section`")
    rules.dtype(INDICES, positions=positions)
    rules.dtype(FLOATS, query=query)
    rules.dtype([query.dtype], key=key, cos_sin_cache=cos_sin_cache)
    rules.require(positions.dim() == 1, "`positions` must be [tokens]")
    for name, tensor in {"query": query, "key": key}.items():
        rules.require(
            tensor.dim() == 2 and len(tensor) == len(positions) and not tensor.size(1) % head_size,
            f"`{name}` must be [tokens, heads * head_size]",
        )
    rules.require(cos_sin_cache.dim() == 2, "`cos_sin_cache` must be [positions, rotary_dim]")
    rotary_dim, multiple = cos_sin_cache.size(1), 64 // query.element_size()
    rules.require(rotary_dim <= head_size, "rotary_dim must not exceed `head_size`")
    rules.require(
        not head_size % multiple and not rotary_dim % multiple,
        f"`head_size` and rotary_dim must be multiples of {multiple} in {query.dtype}",
    )
    rules.require(rotary_mode in (None, "half", "interleaved"), "unknown `rotary_mode`")
    rules.require(cache_mode in (None, "default"), "plain RoPE takes only the default `cache_mode`")


def mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    rotary_mode: str | None = "half",
    **_: object,
) -> tuple[Tensor, Tensor]:
    rows, rotary_dim = cos_sin_cache.shape
    _MROPE.require(
        all(0 <= position < rows for position in positions.tolist()),
        f"`positions` must index the {rows} rows of `cos_sin_cache`",
    )
    cos, sin = cos_sin_cache[positions, None].float().chunk(2, -1)  # [tokens, 1, rotary_dim / 2]
    if rotary_mode == "interleaved":
        first, second = slice(0, rotary_dim, 2), slice(1, rotary_dim, 2)
    else:
        first, second = slice(0, rotary_dim // 2), slice(rotary_dim // 2, rotary_dim)
    heads = torch.cat([query, key], 1).float().unflatten(1, (-1, head_size))
    x, y = heads[..., first], heads[..., second]
    heads[..., first], heads[..., second] = x * cos - y * sin, y * cos + x * sin
    rotated = heads.flatten(1)
    return rotated[:, : query.size(1)], rotated[:, query.size(1) :]


def check_rotary_mul(
    x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> None:
    rules = _ROTARY_MUL
    rules.simulated(rotary_mode == "half" and rotate is None, "any but the plain `half` mode")
    rules.dtype(FLOATS, input=x, r1=cos, r2=sin)
    rules.require(x.dim() in (3, 4), "`input` must have 3 or 4 dimensions")
    rules.require(x.size(-1) < 896 and x.size(-1) % 2 == 0, "head size must be even and below 896")
    # The layout is not an argument, so the factors may suit any of those that the page lists.
    if x.dim() == 3:
        shapes = [(x.size(0), 1), x.shape[:2]]
    else:
        a, b, c, _ = x.shape
        shapes = [(1, 1, c), (a, 1, c), (1, b, 1), (a, b, 1), (a, 1, 1), (a, b, c)]
    rules.require(
        cos.shape == sin.shape and cos.shape in [(*shape, x.size(-1)) for shape in shapes],
        "`r1` and `r2` must have the shape of `input`, but for size 1 in the batch or head axes",
    )


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, *_: object) -> Tensor:
    x = x.float()
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def check_apply_rotary(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str = "BSND",
    rotary_mode: str = "half",
) -> None:
    rules = _APPLY_ROTARY
    rules.simulated(layout == "BSND", f"layout {layout}")
    rules.require(rotary_mode == "half", "A2 and A3 have only the `half` mode")
    rules.dtype(FLOATS, query=query)
    rules.dtype([query.dtype], key=key, cos=cos, sin=sin)
    rules.require(query.dim() == key.dim() == 4 and query.numel(), "`query` and `key` must be BSND")
    batch, tokens, heads, size = query.shape
    rules.require(size in (64, 128), "head size must be 64 or 128")
    rules.require(key.shape == (batch, tokens, key.size(2), size), "`key` must match `query`")
    rules.require(
        cos.shape == sin.shape == (batch, tokens, 1, size), "`cos` and `sin` must be [B, S, 1, D]"
    )
    # CANN's page gives the buffer that one token needs. bfloat16 is computed in float32.
    width = 2 if query.dtype == torch.float16 else 4
    needed = 128 * (5 * (heads + key.size(2)) * width + 4 * query.element_size() + 8)
    rules.require(needed <= 192 << 10, "one token's heads must fit the on-chip buffer")


def apply_rotary(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *_: str, **__: str
) -> tuple[Tensor, Tensor]:
    """In place, although the schema does not say so."""
    return query.copy_(rotary_mul(query, cos, sin)), key.copy_(rotary_mul(key, cos, sin))


def check_swiglu(x: Tensor, dim: int = -1) -> None:
    rules = _SWIGLU
    rules.dtype(FLOATS, input=x)
    rules.contiguous(input=x)
    rules.require(
        x.numel() and 1 <= x.dim() <= 8, "`input` must have 1 to 8 dimensions, none empty"
    )
    rules.require(x.size(dim) % 2 == 0, "`input` must have an even size along `dim`")


def swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, up = x.float().chunk(2, dim)
    return torch.nn.functional.silu(gate) * up
