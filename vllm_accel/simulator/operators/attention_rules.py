"""The documented rules of npu_fused_infer_attention_score and of its _v2, without quantisation."""

import itertools
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from vllm_accel.simulator.operators.rules import HALVES, Rules
from vllm_accel.simulator.tensors import on_npu

RULES = Rules("npu_fused_infer_attention_score")
UNLIMITED = 2**31 - 1
# Values of `sparse_mode`. The last three take one fixed triangle as their mask.
DEFAULT_MASK, ALL_MASK, LEFT_UP_CAUSAL, RIGHT_DOWN_CAUSAL, BAND = range(5)
TRIANGLE = 2048
ROTARY = 64  # the head size of `query_rope` and `key_rope`
_DIMENSIONS = {"TND": 3, "BSH": 3, "BSND": 4, "BNSD": 4}


@dataclass
class Call:
    """The arguments that are simulated, with the operator's names and defaults."""

    query: Tensor
    key: Tensor
    value: Tensor
    atten_mask: Tensor | None = None
    actual_seq_lengths: list[int] | None = None
    actual_seq_lengths_kv: list[int] | None = None
    block_table: Tensor | None = None
    num_heads: int = 1
    scale: float = 1.0
    pre_tokens: int = UNLIMITED
    next_tokens: int = UNLIMITED
    input_layout: str = "BSH"
    num_key_value_heads: int = 0
    sparse_mode: int = DEFAULT_MASK
    inner_precise: int = 0
    block_size: int = 0
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    softmax_lse_flag: bool = False
    heads_first: bool = False  # of the output. It stands for layout TND_NTD, and is no argument.

    @property
    def output_shape(self) -> tuple[int, ...]:
        first, second, *rest = self.query.shape
        return (second, first, *rest) if self.heads_first else (first, second, *rest)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_heads

    @property
    def head_size(self) -> int:
        return self.query.size(-1) // (self.num_heads if self.input_layout == "BSH" else 1)

    @property
    def sequence_axis(self) -> int:
        return {"TND": 0, "BNSD": 2}.get(self.input_layout, 1)

    @property
    def decodes(self) -> bool:
        """Whether the operator takes its branch for one query a request, which has other rules."""
        return self.input_layout != "TND" and self.query.size(self.sequence_axis) == 1


_SIMULATED = frozenset(field.name for field in fields(Call))
# The _v2 operator calls the same CANN kernel, and renames these arguments.
_FROM_V2 = {
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "num_query_heads": "num_heads",
    "softmax_scale": "scale",
    "return_softmax_lse": "softmax_lse_flag",
}


def parse(*args: Tensor, **kwargs: Any) -> tuple[Call, list[int], list[int]]:
    """Checks a call. Returns it, with the query length and the KV length of each request."""
    kwargs = {_FROM_V2.get(name, name): value for name, value in kwargs.items()}
    if kwargs.get("input_layout") == "TND_NTD":
        kwargs |= {"input_layout": "TND", "heads_first": True}
    for name in kwargs.keys() - _SIMULATED:
        RULES.simulated(kwargs.pop(name) is None, f"`{name}`")
    call = Call(*args, **kwargs)  # type: ignore[arg-type]
    _check_tensors(call)
    query_lengths, kv_lengths = _lengths(call)
    if call.block_table is None:
        _check_dense_kv(call, kv_lengths)
    else:
        _check_pages(call, call.block_table, kv_lengths)
    _check_mask(call, len(kv_lengths))
    return call, query_lengths, kv_lengths


def _check_tensors(call: Call) -> None:
    query, layout = call.query, call.input_layout
    RULES.simulated(layout in _DIMENSIONS, f"layout {layout}")
    tensors = {name: value for name, value in vars(call).items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        RULES.require(on_npu(tensor), f"`{name}` must be on the NPU")
    tensors.pop("block_table", None)
    RULES.contiguous(**tensors)
    RULES.dtype(HALVES, query=query)
    RULES.dtype([query.dtype], key=call.key, value=call.value)
    RULES.require(call.key.shape == call.value.shape, "`key` and `value` must have one shape")
    RULES.require(query.dim() == _DIMENSIONS[layout], f"`query` must be in layout {layout}")

    heads, size = call.num_heads, call.head_size
    RULES.require(
        query.size(2) == heads * size
        if layout == "BSH"
        else query.size(layout.index("N")) == heads,
        "`num_heads` must match `query`",
    )
    RULES.require(heads <= 256, "there are at most 256 heads")
    RULES.simulated(layout == "TND" or not call.softmax_lse_flag, "`softmax_lse_flag` outside TND")
    if call.query_rope is not None or call.key_rope is not None:
        _check_latent(call)
        return
    RULES.require(not call.heads_first, "TND_NTD needs `query_rope` and `key_rope`")
    RULES.require(
        heads % call.kv_heads == 0 and heads // call.kv_heads <= 64,
        "`num_heads` must be 1 to 64 times `num_key_value_heads`",
    )
    RULES.require(size <= 512 and size % 16 == 0, "head size must be a multiple of 16, up to 512")
    if layout == "TND":
        # The page is older than CANN 9, whose tiling takes any size up to 256 for such a cache.
        any_size = call.block_table is not None and call.key.dim() == 3 and size <= 256
        RULES.require(
            any_size or size == 128 or (size in (64, 192) and heads == call.kv_heads),
            "TND takes head sizes up to 256 with a paged cache of three dimensions, and otherwise "
            f"128, or 64 and 192 without grouped queries; not {size}",
        )
    RULES.require(call.inner_precise in range(2 if call.decodes else 4), "bad `inner_precise`")


def _check_latent(call: Call) -> None:
    query_rope, key_rope, heads = call.query_rope, call.key_rope, call.num_heads
    if query_rope is None or key_rope is None:
        return RULES.require(False, "`query_rope` and `key_rope` must come together")
    RULES.simulated(call.input_layout == "TND", "`query_rope` outside TND")
    RULES.dtype([call.query.dtype], query_rope=query_rope, key_rope=key_rope)
    RULES.require(call.head_size in (512, 128), "`query_rope` needs head size 512 or 128")
    for name, rope, main in (("query", query_rope, call.query), ("key", key_rope, call.key)):
        RULES.require(
            rope.shape == (*main.shape[:-1], ROTARY),
            f"`{name}_rope` must have the shape of `{name}`, but for a head size of {ROTARY}",
        )
    if call.head_size == 512:
        RULES.require(heads <= 128 and heads.bit_count() == 1, "heads must be a power of two")
        RULES.require(call.kv_heads == 1, "head size 512 takes one KV head")
        RULES.require(call.sparse_mode in (0, 3, 4), "head size 512 takes sparse modes 0, 3 and 4")
        RULES.require(not call.softmax_lse_flag, "head size 512 gives no log-sum-exp")
    else:
        RULES.require(not call.heads_first, "TND_NTD needs head size 512")
        RULES.simulated(heads == call.kv_heads, "`query_rope` with grouped heads of size 128")


def _lengths(call: Call) -> tuple[list[int], list[int]]:
    queries, kv = call.actual_seq_lengths, call.actual_seq_lengths_kv
    paged = call.block_table is not None
    RULES.require(kv or not paged, "a paged cache needs `actual_seq_lengths_kv`")
    if call.input_layout == "TND":
        RULES.require(queries and kv, "TND needs both lists of lengths")
        assert queries and kv
        RULES.require(len(queries) == len(kv), "both lists of lengths must cover every request")
        RULES.require(len(queries) <= 4096, "TND takes at most 4096 requests")
        RULES.require(
            queries[-1] == len(call.query),
            f"cumulative query lengths must end at T = {len(call.query)}, not {queries[-1]}",
        )
        queries, kv = _differences(queries), kv if paged else _differences(kv)
    else:
        batch, rows = len(call.query), call.query.size(call.sequence_axis)
        RULES.require(batch <= 65536, "there are at most 65536 requests")
        queries = _per_request(None if call.decodes else queries, batch, rows)
        kv = _per_request(kv, batch, 0 if paged else call.key.size(call.sequence_axis))
        RULES.require(max(queries) <= rows, f"a query length exceeds S = {rows}")
        RULES.require(not call.decodes or max(kv) <= 262144, "decode reads at most 262144 keys")
    RULES.require(min(*queries, *kv) >= 0, "lengths must not be negative, nor their sums decrease")
    return queries, kv


def _differences(sums: list[int]) -> list[int]:
    return [end - start for start, end in itertools.pairwise([0, *sums])]


def _per_request(lengths: list[int] | None, batch: int, default: int) -> list[int]:
    lengths = lengths or [default]
    RULES.require(
        len(lengths) == 1 or len(lengths) >= batch,
        f"a list of lengths must have one entry, or cover all {batch} requests",
    )
    return lengths * batch if len(lengths) == 1 else lengths[:batch]


def _check_dense_kv(call: Call, kv_lengths: list[int]) -> None:
    rows = call.key.size(call.sequence_axis)
    batch, heads, size = len(call.query), call.kv_heads, call.head_size
    shape = {
        "TND": (rows, heads, size),
        "BSH": (batch, rows, heads * size),
        "BSND": (batch, rows, heads, size),
        "BNSD": (batch, heads, rows, size),
    }[call.input_layout]
    RULES.require(call.key.shape == shape, f"`key` must have shape {shape}")
    read = sum(kv_lengths) if call.input_layout == "TND" else max(kv_lengths)
    RULES.require(read <= rows, f"KV lengths exceed the {rows} rows of `key`")


def _check_pages(call: Call, table: Tensor, kv_lengths: list[int]) -> None:
    block, heads, size = call.block_size, call.kv_heads, call.head_size
    if call.input_layout == "TND":
        step, largest = 16, 1024 if size in (128, 512) else 512
    else:
        step, largest = 16 if call.decodes else 128, 512
    RULES.require(
        0 < block <= largest and block % step == 0,
        f"`block_size` must be a multiple of {step}, up to {largest}; not {block}",
    )
    shapes: list[tuple[int, ...]] = [(block, heads * size)]
    if call.input_layout in ("TND", "BNSD"):
        shapes.append((heads, block, size))
    RULES.require(
        call.key.shape[1:] in shapes,
        f"each block of the cache must have a shape in {shapes}, not {tuple(call.key.shape[1:])}",
    )
    RULES.dtype([torch.int32], block_table=table)
    RULES.require(
        table.dim() == 2 and len(table) == len(kv_lengths),
        f"`block_table` must have a row for each of the {len(kv_lengths)} requests",
    )
    RULES.require(
        max(kv_lengths) <= table.size(1) * block,
        f"`block_table` is too narrow for a KV length of {max(kv_lengths)}",
    )


def _check_mask(call: Call, batch: int) -> None:
    mask, mode = call.atten_mask, call.sparse_mode
    RULES.require(mode in range(5), "`sparse_mode` must be from 0 to 4")
    if mask is None:
        RULES.require(mode == DEFAULT_MASK or call.decodes, f"sparse mode {mode} needs a mask")
        return
    RULES.dtype((torch.bool, torch.int8, torch.uint8), atten_mask=mask)
    if mode >= LEFT_UP_CAUSAL:
        RULES.require(
            mask.shape in [(1,) * ones + (TRIANGLE, TRIANGLE) for ones in range(3)],
            f"sparse mode {mode} needs a mask of {TRIANGLE} by {TRIANGLE}",
        )
        return
    RULES.require(call.input_layout != "TND", "TND takes a mask only in sparse modes 2 to 4")
    rows = call.query.size(call.sequence_axis)
    leading = [(1, rows), (batch, 1, rows), (1, 1, rows), (batch,) if call.decodes else (rows,)]
    RULES.require(mask.shape[:-1] in leading, f"the mask must be one of {leading}, by KV length")
    if call.block_table is None:
        columns = call.key.size(call.sequence_axis)
    else:
        columns = call.block_table.size(1) * call.block_size
    RULES.require(mask.size(-1) >= columns, f"the mask must have at least {columns} columns")
