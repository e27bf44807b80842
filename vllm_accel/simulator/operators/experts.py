"""The four steps of a mixture of experts: choose, sort, multiply by group, and combine."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from vllm_accel.simulator.operators.rules import FLOATS, HALVES, Rules, dtype_of, is_dense

_GATING = Rules("npu_moe_gating_top_k_softmax")
_INIT = Rules("npu_moe_init_routing_v2")
_MATMUL = Rules("npu_grouped_matmul")
_FINALIZE = Rules("npu_moe_finalize_routing")
_MAX_CHOICES = 1024
_MAX_EXPERTS = 10_240
_MAX_GROUPS = 1024
_INNER_LIMIT = 65_536
# With int8 inputs, the type that the scales must have for each type of result.
_SCALE_TYPES = {torch.bfloat16: torch.bfloat16, torch.float16: torch.float32}


def check_gating(x: Tensor, finished: Tensor | None = None, k: int = 1) -> None:
    rules = _GATING
    rules.simulated(finished is None, "`finished`")
    rules.dtype(FLOATS, x=x)
    rules.require(x.dim() in (2, 3), "`x` must have 2 or 3 dimensions")
    rules.require(
        0 < k <= min(x.size(-1), _MAX_CHOICES),
        f"`k` must be positive, and at most the number of experts and {_MAX_CHOICES}",
    )


def gating(x: Tensor, finished: None = None, k: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    weights, experts = x.float().softmax(-1).topk(k)
    # The page does not say which experts NaN gets, so here it gets none that exists.
    experts.masked_fill_(weights.isnan(), x.size(-1))
    return weights, experts, torch.arange(experts.numel()).view(k, -1).T.reshape(experts.shape)


def check_init_routing(
    x: Tensor,
    expert_idx: Tensor,
    *,
    active_num: int = -1,
    expert_num: int = -1,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    active_expert_range: list[int] | None = None,
    **others: object,
) -> None:
    rules = _INIT
    rules.simulated(not others, " and ".join(f"`{name}`" for name in others))
    rules.simulated(
        expert_tokens_num_flag and expert_tokens_num_type == 0, "any tally but the running sum"
    )
    rules.dtype([*FLOATS, torch.int8], x=x)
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
    ends = experts.bincount(minlength=expert_num)[first:end].cumsum(0)
    return rows, places, ends, _unwritten(len(experts))


def check_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    scale: list[Tensor] | None = None,
    per_token_scale: list[Tensor] | None = None,
    group_list: Tensor | None = None,
    split_item: int = 0,
    group_type: int | None = None,
    output_dtype: int | None = None,
    **others: object,
) -> None:
    rules = _MATMUL
    rules.simulated(not others, " and ".join(f"`{name}`" for name in others))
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
    if rows.dtype != torch.int8:
        rules.simulated(weights.dtype != torch.int8, "an int8 `weight` with a float `x`")
        rules.dtype([rows.dtype], weight=weights)
        rules.require(
            result == rows.dtype and not scale and not per_token_scale,
            "a float `x` takes no scales, and gives its own type",
        )
        return
    rules.dtype([torch.int8], weight=weights)
    rules.simulated(scale and per_token_scale, "int8 without `scale` and `per_token_scale`")
    assert scale and per_token_scale
    rules.require(result in HALVES, "`per_token_scale` needs a 16-bit `output_dtype`")
    rules.dtype([_SCALE_TYPES[result]], scale=scale[0])
    rules.dtype([torch.float32], per_token_scale=per_token_scale[0])
    rules.require(
        [s.shape for s in (*scale, *per_token_scale)] == [(groups, outputs), (len(rows),)],
        "`scale` must be [groups, N] and `per_token_scale` [M]",
    )


def grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    group_list: Tensor,
    scale: list[Tensor] | None = None,
    per_token_scale: list[Tensor] | None = None,
    **_: object,
) -> list[Tensor]:
    rows, edges = x[0], [0, *group_list.tolist()]
    # The page wants the last group to end with `x`. Expert parallelism leaves rows over.
    _MATMUL.require(
        edges == sorted(edges) and edges[-1] <= len(rows),
        "`group_list` must be a running sum within the rows of `x`",
    )
    products = _unwritten(len(rows), weight[0].size(2))
    for group, (start, end) in enumerate(pairwise(edges)):
        if start < end:
            product = rows[start:end].float() @ weight[0][group].float()
            products[start:end] = product * scale[0][group] if scale else product
    return [products * per_token_scale[0][:, None] if per_token_scale else products]


def check_finalize_routing(
    rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    places: Tensor,
    experts: Tensor | None,
    drop_pad_mode: int = 0,
    k: int = 1,
) -> None:
    rules = _FINALIZE
    plain = all(value is None for value in (skip1, skip2, bias, experts)) and k == 1
    rules.simulated(plain and scales is not None, "any but a sum by `scales`")
    assert scales is not None
    rules.dtype(FLOATS, expanded_permuted_rows=rows)
    rules.dtype([rows.dtype], scales=scales)
    rules.dtype([torch.int32], expanded_src_to_dst_row=places)
    rules.require(drop_pad_mode in range(4), "`drop_pad_mode` must be 0 to 3")
    rules.require(
        scales.dim() == 2 and places.shape == (scales.numel(),),
        "`scales` must be [tokens, k] and `expanded_src_to_dst_row` [tokens * k]",
    )
    if drop_pad_mode % 2:
        fits = rows.dim() == 3 and len(rows) >= scales.size(1)
        rules.require(fits, "with drops the rows must be [E, C, hidden], and E at least k")
    else:
        fits = rows.dim() == 2 and len(rows) == len(places)
        rules.require(fits, "without drops the rows must be [tokens * k, hidden]")


def finalize_routing(rows: Tensor, *arguments: Any) -> Tensor:
    scales, places, _, drop_pad_mode, *_ = (*arguments[3:], 0)
    rows, lowest = rows.flatten(0, -2), -(drop_pad_mode % 2)
    _FINALIZE.require(
        ((places >= lowest) & (places < len(rows))).all(),
        f"`expanded_src_to_dst_row` must be {lowest} to {len(rows) - 1} in this `drop_pad_mode`",
    )
    places = places.view(scales.shape) if drop_pad_mode >= 2 else places.view(-1, len(scales)).T
    chosen = rows[places].float().masked_fill_(places[..., None] < 0, 0)  # [tokens, k, hidden]
    combined: Tensor = (chosen * scales[..., None]).sum(1)
    return combined


def _unwritten(*shape: int) -> Tensor:
    """What an operator leaves alone may hold anything."""
    return torch.full(shape, torch.nan)
