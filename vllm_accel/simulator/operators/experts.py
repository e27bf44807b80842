"""The four steps of a mixture of experts: choose, sort, multiply by group, and combine."""

from itertools import pairwise

import torch
from torch import Tensor

from vllm_accel.simulator.operators.formats import is_nz
from vllm_accel.simulator.operators.quantised import dynamic_quant, scale_values
from vllm_accel.simulator.operators.rules import FLOATS, HALVES, Rules, dtype_of, is_dense

_GATING = Rules("npu_moe_gating_top_k")
_INIT = Rules("npu_moe_init_routing_v2")
_MATMUL = Rules("npu_grouped_matmul")
_SWIGLU = Rules("npu_grouped_matmul_swiglu_quant_v2")
_UNPERMUTE = Rules(
    "npu_moe_token_unpermute", source="hicann/ops-transformer, moe/moe_token_unpermute"
)
_MAX_CHOICES = 512
_MAX_SCORED = 2048
_MAX_EXPERTS = 10_240
_MAX_GROUPS = 1024
_INNER_LIMIT = 65_536
_MAX_SWIGLU_OUTPUTS = 10_240
# With int8 inputs, the type that the scales must have for each type of result.
_SCALE_TYPES = {torch.bfloat16: torch.bfloat16, torch.float16: torch.float32}


def check_gating(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
    **others: object,
) -> None:
    rules = _GATING
    rules.no_others(others)
    rules.dtype(FLOATS, x=x)
    rules.require(x.dim() == 2, "`x` must be [tokens, experts]")
    if bias is not None:
        rules.dtype([x.dtype], bias=bias)
        rules.require(bias.shape == x.shape[1:], "`bias` must be [experts]")
    rules.require(renorm == 0, "`renorm` must be 0")
    rules.require({norm_type, group_select_mode} <= {0, 1}, "each mode must be 0 or 1")
    rules.require(0 < k_group <= group_count, "`k_group` must be 1 to `group_count`")
    size, left = divmod(x.size(1), group_count)
    # The page asks for more than 2. CANN's tiling asks only for what a group's score reads.
    rules.require(not left and size > group_select_mode, "`group_count` must divide the experts")
    rules.require(
        -(-size // 32) * 32 * group_count <= _MAX_SCORED,
        f"the groups, each padded to 32, must hold at most {_MAX_SCORED} experts",
    )
    rules.require(0 < k <= k_group * size, "`k` must be positive, and fit in the chosen groups")


def gating(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    norm_type: int = 0,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
    **_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    scores = x.float().sigmoid() if norm_type else x.float().softmax(1)
    biased = (scores if bias is None else scores + bias).unflatten(1, (group_count, -1))
    best_groups = biased.topk(1 + group_select_mode).values.sum(2).topk(k_group).indices
    dropped = torch.ones(biased.shape[:2], dtype=torch.bool).scatter_(1, best_groups, False)
    allowed = biased.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    experts = allowed.argsort(dim=1, descending=True, stable=True)[:, :k]
    weights = scores.gather(1, experts)
    if norm_type:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    # The page does not say which experts NaN gets, so here it gets none that exists.
    experts = experts.masked_fill(weights.isnan(), x.size(1))
    return weights * routed_scaling_factor, experts, _unwritten(*x.shape)


def check_init_routing(
    x: Tensor,
    expert_idx: Tensor,
    *,
    active_num: int = -1,
    expert_num: int = -1,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    active_expert_range: list[int] | None = None,
    quant_mode: int = -1,
    **others: object,
) -> None:
    rules = _INIT
    rules.no_others(others)
    rules.simulated(expert_tokens_num_flag and expert_tokens_num_type == 1, "any tally but counts")
    rules.simulated(quant_mode in (-1, 1), "any `quant_mode` but dynamic int8")
    rules.dtype([*FLOATS, torch.int8] if quant_mode == -1 else FLOATS, x=x)
    rules.dtype([torch.int32], expert_idx=expert_idx)
    rules.require(
        x.dim() == expert_idx.dim() == 2 and len(x) == len(expert_idx),
        "`x` must be [tokens, hidden] and `expert_idx` [tokens, k]",
    )
    rules.require(active_num >= -1, "`active_num` must be at least -1")
    rules.simulated(not 0 < active_num < expert_idx.numel(), "an `active_num` that drops rows")
    rules.require(0 < expert_num <= _MAX_EXPERTS, f"`expert_num` must be 1 to {_MAX_EXPERTS}")
    first, end = active_expert_range or (0, expert_num)
    rules.require(0 <= first < end <= expert_num, "`active_expert_range` must be in `expert_num`")


def init_routing(
    x: Tensor,
    expert_idx: Tensor,
    *,
    expert_num: int,
    active_expert_range: list[int] | None = None,
    quant_mode: int = -1,
    **_: object,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    first, end = active_expert_range or (0, expert_num)
    experts = expert_idx.flatten()
    _INIT.require(
        ((experts >= 0) & (experts < expert_num)).all(),
        f"`expert_idx` must name one of the {expert_num} experts",
    )
    order = experts.argsort(stable=True)
    order = order[(experts[order] >= first) & (experts[order] < end)]
    rows = _unwritten(len(experts), x.size(1))
    rows[: len(order)] = x[order // expert_idx.size(1)]
    places = torch.full([len(experts)], -1).index_put_([order], torch.arange(len(order)))
    counts = experts.bincount(minlength=expert_num)[first:end]
    rows, scales = dynamic_quant(rows) if quant_mode == 1 else (rows, _unwritten(len(experts)))
    return rows, places, counts, scales


def check_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    bias: list[Tensor] | None = None,
    scale: list[Tensor] | None = None,
    per_token_scale: list[Tensor] | None = None,
    group_list: Tensor | None = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
    output_dtype: int | None = None,
    **others: object,
) -> None:
    rules = _MATMUL
    rules.no_others(others)
    rules.simulated(group_list_type in (0, 1), "a sparse `group_list`")
    rules.simulated(len(x) == len(weight) == 1 and group_type == 0, "any but one `x` in row groups")
    rows, weights, result = x[0], weight[0], dtype_of(output_dtype) or x[0].dtype
    rules.require(split_item in (2, 3), "one `x` and one `weight` need `split_item` 2 or 3")
    rules.require(
        rows.dim() == 2 and weights.dim() == 3 and rows.size(1) == weights.size(1),
        "`x` must be [M, K] and `weight` [groups, K, N]",
    )
    groups, inputs, outputs = weights.shape
    rules.require(
        group_list is not None and group_list.shape == (groups,) and group_list.dtype == torch.long,
        "`group_list` must be int64 [groups]",
    )
    rules.require(groups <= _MAX_GROUPS, f"there may be at most {_MAX_GROUPS} groups")
    rules.contiguous(x=rows)
    rules.require(is_dense(weights), "`weight` must be contiguous, or such a tensor transposed")
    rules.require(
        max(inputs, outputs if weights.is_contiguous() else 0) < _INNER_LIMIT,
        f"the last axis in memory of `x` and `weight` must be under {_INNER_LIMIT}",
    )
    rules.dtype([*FLOATS, torch.int8], x=rows)
    four_bits = weights.dtype == torch.int32
    rules.simulated(bool(bias) == four_bits, "a `bias` without int4 weights, or the reverse")
    if rows.dtype != torch.int8:
        rules.simulated(weights.is_floating_point(), "an integer `weight` with a float `x`")
        rules.dtype([rows.dtype], weight=weights)
        rules.require(
            result == rows.dtype and not scale and not per_token_scale,
            "a float `x` takes no scales, and gives its own type",
        )
        return
    rules.dtype([torch.int8, torch.int32], weight=weights)
    rules.simulated(scale and per_token_scale, "int8 without `scale` and `per_token_scale`")
    assert scale and per_token_scale
    rules.require(result in HALVES, "`per_token_scale` needs a 16-bit `output_dtype`")
    rules.dtype([torch.int64 if four_bits else _SCALE_TYPES[result]], scale=scale[0])
    rules.dtype([torch.float32], per_token_scale=per_token_scale[0])
    scale_shape = (groups, 1, 8 * outputs) if four_bits else (groups, outputs)
    rules.require(
        [s.shape for s in (*scale, *per_token_scale)] == [scale_shape, (len(rows),)],
        "`scale` must be [groups, N], or [groups, 1, N] for int4, and `per_token_scale` [M]",
    )
    if bias:
        rules.dtype([torch.float32], bias=bias[0])
        rules.require(bias[0].shape == (groups, 8 * outputs), "`bias` must be [groups, N]")


def grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    group_list: Tensor,
    group_list_type: int = 0,
    bias: list[Tensor] | None = None,
    scale: list[Tensor] | None = None,
    per_token_scale: list[Tensor] | None = None,
    **_: object,
) -> list[Tensor]:
    ends = group_list.cumsum(0) if group_list_type else group_list
    rows, edges = x[0], [0, *ends.tolist()]
    # The page wants the last group to end with `x`. Expert parallelism leaves rows over.
    _MATMUL.require(
        edges == sorted(edges) and edges[-1] <= len(rows),
        "`group_list` must be counts or their running sum, within the rows of `x`",
    )
    four_bits = weight[0].dtype == torch.int32
    products = _unwritten(len(rows), weight[0].size(2) * (8 if four_bits else 1))
    for group, (start, end) in enumerate(pairwise(edges)):
        if start == end:
            continue
        left, right = rows[start:end].float(), weight[0][group]
        if four_bits:
            # The kernel splits an activation into two signed halves, which add up to 8 less.
            nibbles = right[..., None] << torch.arange(28, -1, -4, dtype=torch.int32)
            left, right = left - 8, (nibbles >> 28).flatten(1)
        product = left @ right.float()
        if scale:
            product *= scale_values(scale[0][group])
        products[start:end] = product + bias[0][group] if bias else product
    return [products * per_token_scale[0][:, None] if per_token_scale else products]


def check_matmul_swiglu(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    group_list_type: int = 0,
    **others: object,
) -> None:
    rules = _SWIGLU
    rules.no_others(others)
    rules.require(len(weight) == len(weight_scale) == 1, "each list must hold one tensor")
    rules.require(group_list_type in (0, 1), "`group_list_type` must be 0 or 1")
    rules.dtype([torch.int8], x=x)
    # CANN's tiling reads the width from the storage, and a view keeps the shape of int8's tiles.
    rules.require(
        weight[0].dtype != torch.int32 or not is_nz(weight[0]),
        "an int4 `weight` must not be a view of int8 in the NZ format",
    )
    rules.simulated(weight[0].dtype != torch.int32, "int4")
    rules.dtype([torch.int8], weight=weight[0])
    rules.dtype(FLOATS, weight_scale=weight_scale[0])
    rules.dtype([torch.float32], x_scale=x_scale)
    rules.dtype([torch.int64], group_list=group_list)
    groups, inputs, outputs = weight[0].shape
    rules.require(
        (x.shape[1:], x_scale.shape, weight_scale[0].shape, group_list.shape)
        == ((inputs,), x.shape[:1], (groups, outputs), (groups,)),
        "`x` must be [M, K], `x_scale` [M], `weight_scale` [groups, N] and `group_list` [groups]",
    )
    rules.require(groups <= _MAX_GROUPS, f"there may be at most {_MAX_GROUPS} groups")
    rules.require(outputs <= _MAX_SWIGLU_OUTPUTS, f"N must be at most {_MAX_SWIGLU_OUTPUTS}")
    rules.require(inputs < _INNER_LIMIT, f"K must be under {_INNER_LIMIT}")


def matmul_swiglu(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    group_list_type: int = 0,
) -> tuple[Tensor, Tensor]:
    (products,) = grouped_matmul(
        [x],
        weight,
        group_list=group_list,
        group_list_type=group_list_type,
        scale=weight_scale,
        per_token_scale=[x_scale],
    )
    gate, up = products.chunk(2, 1)
    return dynamic_quant(torch.nn.functional.silu(gate) * up)


def check_unpermute(
    rows: Tensor, places: Tensor, probs: Tensor | None = None, padded_mode: bool = False
) -> None:
    rules = _UNPERMUTE
    rules.require(not padded_mode, "`padded_mode` must be False")
    rules.simulated(probs is not None, "a call without `probs`")
    assert probs is not None
    rules.dtype(FLOATS, permuted_tokens=rows, probs=probs)
    rules.dtype([torch.int32], sorted_indices=places)
    rules.require(
        rows.dim() == probs.dim() == 2 and places.shape == (probs.numel(),),
        "`probs` must be [tokens, k] and `sorted_indices` [tokens * k]",
    )
    rules.require(probs.size(1) <= _MAX_CHOICES, f"k must be at most {_MAX_CHOICES}")


def unpermute(rows: Tensor, places: Tensor, probs: Tensor) -> Tensor:
    places = places.view(probs.shape)
    # The kernel skips these, so what their rows hold does not matter.
    skipped = (probs == 0) | (places >= len(rows))
    _UNPERMUTE.require((skipped | (places >= 0)).all(), "`sorted_indices` must not be negative")
    chosen = rows[places.masked_fill(skipped, 0)].float() * probs[..., None]  # [tokens, k, hidden]
    return chosen.masked_fill_(skipped[..., None], 0).sum(1)


def unpermute_for_autograd(rows: Tensor, places: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    """Outside inference mode torch_npu calls this form, which keeps the rows for a gradient."""
    return unpermute(rows, places, probs), rows


def _unwritten(*shape: int) -> Tensor:
    """What an operator leaves alone may hold anything."""
    return torch.full(shape, torch.nan)
