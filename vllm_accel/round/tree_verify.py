"""Finds the accepted path through each tree of a batch, and moves it into place."""

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import murmur3_uniform32

from vllm_accel.drafters.tree.storage import (
    DEPTH,
    FIELDS,
    FROM_DRAFTER,
    NODES,
    PARENT,
    TOKEN,
    TreeStorage,
)
from vllm_accel.round.shape import RoundShape


@triton.jit(do_not_specialize=["query_len", "draft_depth"])
def _walk_kernel(
    sampled_ptr,  # [rows, draft_depth + 1]
    counts_ptr,  # [rows]
    path_tokens_ptr,  # [rows, draft_depth + 1]
    chain_accepted_ptr,  # [rows]
    drawn_ptr,  # [rows, query_len] the target's token after each node
    idx_mapping_ptr,  # [rows]
    nodes_ptr,  # [max_num_reqs, FIELDS, NODES]
    chains_ptr,  # [max_num_reqs, draft_depth] read, then overwritten with the path's drafts
    from_drafter_ptr,  # [max_num_reqs] or None
    from_drafter_stride,
    rates_ptr,  # [draft_depth] or None: vLLM's synthetic acceptance, which only the chain gets
    seeds_ptr,  # [max_num_reqs]
    positions_ptr,  # [rows, query_len]
    first_row,
    query_len,
    draft_depth,
    PLACES: tl.constexpr,
):
    row = tl.program_id(0)
    req_idx = tl.load(idx_mapping_ptr + row)
    real = req_idx >= 0
    req_idx = tl.maximum(req_idx, 0)
    nodes_ptr += req_idx * FIELDS * NODES
    tokens_ptr, parents_ptr = nodes_ptr + TOKEN * NODES, nodes_ptr + PARENT * NODES
    drawn_ptr += row * query_len

    # A node is accepted if it and each of its ancestors is what the target drew before it.
    nodes = tl.arange(0, NODES)
    node = tl.where(nodes < query_len, nodes, 0)
    depths = tl.load(nodes_ptr + DEPTH * NODES + node)
    accepted = tl.where(real, 1, 0) + tl.zeros([NODES], tl.int32)
    for _ in range(draft_depth):
        parent = tl.load(parents_ptr + node)
        if rates_ptr is None:
            right = tl.load(tokens_ptr + node) == tl.load(drawn_ptr + parent).to(tl.int32)
        else:
            place = tl.minimum(tl.maximum(node - 1, 0), draft_depth - 1)
            position = tl.load(positions_ptr + row * query_len)
            chance = murmur3_uniform32(tl.load(seeds_ptr + req_idx), position, place)
            right = (node <= draft_depth) & (chance < tl.load(rates_ptr + place))
        accepted = tl.where(right | (node == 0), accepted, 0)
        node = parent
    # Lookup may repeat one of the drafter's nodes, so take the deepest, and of those the first.
    key = tl.max(accepted * (depths * NODES + (NODES - 1 - nodes)), axis=0)
    length = key // NODES
    last = tl.where(length > 0, NODES - 1 - key % NODES, 0)

    # Place j of the path holds the ancestor of `last` at depth j.
    places = tl.arange(0, PLACES)
    path, following = tl.zeros([PLACES], tl.int32) + last, tl.zeros([PLACES], tl.int32) + last
    for climbed in range(length):
        following = tl.where(length - climbed > places, path, following)
        path = tl.where(length - climbed > places, tl.load(parents_ptr + path), path)
    bonus = tl.load(drawn_ptr + last).to(tl.int32)
    tokens = tl.where(places < length, tl.load(tokens_ptr + following), bonus)
    out, in_row = row * (draft_depth + 1) + places, places <= draft_depth
    tl.store(sampled_ptr + out, tokens.to(tl.int64), mask=in_row)
    source = (first_row + row) * query_len + tl.where(places <= length, path, places)
    tl.store(path_tokens_ptr + out, source.to(tl.int64), mask=in_row)
    tl.store(counts_ptr + row, length + 1)

    if real:
        chains_ptr += req_idx * draft_depth
        chain = tl.load(chains_ptr + places, mask=places < draft_depth, other=-1).to(tl.int32)
        same = (chain == tokens) & (places <= length)
        tl.store(chain_accepted_ptr + row, tl.min(tl.where(same, PLACES, places), axis=0))
        chain = tl.where(places < length, tokens, chain)
        tl.store(chains_ptr + places, chain.to(tl.int64), mask=places < draft_depth)
        if from_drafter_ptr is not None:
            from_drafter = tl.load(nodes_ptr + FROM_DRAFTER * NODES + last)
            tl.store(from_drafter_ptr + req_idx * from_drafter_stride, from_drafter)


@triton.jit(do_not_specialize=["query_len", "draft_depth"])
def _move_kernel(
    layers_ptr,  # [layers, 2] the address of each one's cache, and its cache group
    path_tokens_ptr,  # [rows, draft_depth + 1]
    slot_mappings_ptr,  # [groups, max_num_tokens]
    slot_mappings_stride,
    block_stride,
    head_stride,
    slot_stride,
    query_len,
    draft_depth,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """A node that must move lies beyond the chain, and moves into it. So no two moves meet."""
    row, place = tl.program_id(0) // draft_depth, tl.program_id(0) % draft_depth + 1
    source = tl.load(path_tokens_ptr + row * (draft_depth + 1) + place)
    target = row * query_len + place
    if source != target:
        layers_ptr += tl.program_id(1) * 2
        cache_ptr = tl.cast(tl.load(layers_ptr), tl.pointer_type(tl.int16))
        cache_ptr += tl.program_id(2).to(tl.int64) * head_stride
        slot_mappings_ptr += tl.load(layers_ptr + 1) * slot_mappings_stride
        old, new = tl.load(slot_mappings_ptr + source), tl.load(slot_mappings_ptr + target)
        old_ptr = cache_ptr + old // BLOCK_SIZE * block_stride + old % BLOCK_SIZE * slot_stride
        new_ptr = cache_ptr + new // BLOCK_SIZE * block_stride + new % BLOCK_SIZE * slot_stride
        for start in tl.static_range(0, WIDTH, CHUNK):
            columns = start + tl.arange(0, CHUNK)
            values = tl.load(old_ptr + columns, mask=columns < WIDTH)
            tl.store(new_ptr + columns, values, mask=columns < WIDTH)


class TreeVerifier:
    def __init__(
        self,
        storage: TreeStorage,
        layers: list[tuple[Attention, int]],
        chains: torch.Tensor,
        from_drafter: torch.Tensor | None,
    ) -> None:
        """`layers` are the target's, each with its cache group."""
        self._storage, self._chains, self._from_drafter = storage, chains, from_drafter
        # [blocks, heads, block_size, width], as are all. FP8 values move in pairs.
        self._cache = layers[0][0].kv_cache.view(torch.int16)
        table = [(layer.kv_cache.data_ptr(), group) for layer, group in layers]
        self._layers = torch.tensor(table, dtype=torch.int64, device=chains.device)

    def walk(
        self,
        drawn: torch.Tensor,
        shape: RoundShape,
        rows: slice,
        idx_mapping: torch.Tensor,
        positions: torch.Tensor,
        seeds: torch.Tensor,
        synthetic_rates: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens [rows, draft_depth + 1] of some rows, and how many of each are valid."""
        storage, from_drafter = self._storage, self._from_drafter
        num_rows, width = rows.stop - rows.start, shape.drafts.depth + 1
        sampled = drawn.new_empty(num_rows, width)
        counts = drawn.new_empty(num_rows, dtype=torch.int32)
        _walk_kernel[(num_rows,)](
            sampled,
            counts,
            storage.path_tokens[rows.start * width :],
            storage.chain_accepted[rows],
            drawn,
            idx_mapping[rows],
            storage.nodes,
            self._chains,
            from_drafter,
            0 if from_drafter is None else from_drafter.stride(0),
            synthetic_rates,
            seeds,
            positions[rows.start * shape.verify_len :],
            rows.start,
            shape.verify_len,
            shape.drafts.depth,
            PLACES=triton.next_power_of_2(width),
            num_warps=1,
        )
        return sampled, counts

    def move_paths(
        self, shape: RoundShape, slot_mappings: torch.Tensor, hidden_states: list[torch.Tensor]
    ) -> None:
        """Put the accepted nodes' keys, values and hidden states where a chain's would be."""
        cache, num_tokens = self._cache, shape.chain.num_tokens
        _, heads, block_size, width = cache.shape
        _move_kernel[shape.rows * shape.drafts.depth, len(self._layers), heads](
            self._layers,
            self._storage.path_tokens,
            slot_mappings,
            slot_mappings.stride(0),
            *cache.stride()[:3],
            shape.verify_len,
            shape.drafts.depth,
            BLOCK_SIZE=block_size,
            WIDTH=width,
            CHUNK=min(1024, triton.next_power_of_2(width)),
            num_warps=1,
        )
        for states in hidden_states:
            states[:num_tokens] = states.index_select(0, self._storage.path_tokens[:num_tokens])
