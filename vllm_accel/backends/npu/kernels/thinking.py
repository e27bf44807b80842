"""The two parts of `thinking_token_budget` that do not lower as vLLM writes them."""

from vllm.triton_utils import tl, triton


@triton.jit
def token_at(
    history_ptr: tl.tensor,  # [max_num_reqs, max_model_len]
    history_stride: tl.tensor,
    input_ids_ptr: tl.tensor,  # [num_rows]: each request's last token, then its drafts
    first_row: tl.tensor,
    req_idx: tl.tensor,
    history_len: tl.tensor,
    position: tl.tensor,
) -> tl.tensor:
    """A request's token at `position`, counting its drafts as if they were accepted."""
    known = tl.load(history_ptr + req_idx * history_stride + tl.minimum(position, history_len - 1))
    draft = tl.load(input_ids_ptr + first_row + tl.maximum(position - history_len + 1, 0))
    return tl.where(position < history_len, known, draft)


@triton.jit
def _last_match(
    tokens_ptr: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    marker_ptr: tl.tensor,
    last: tl.tensor,
    MARKER_LEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Where the marker last starts within [begin, end), or else `last`."""
    for first in range(begin, end, BLOCK):
        starts = first + tl.arange(0, BLOCK)
        found = starts
        for i in tl.static_range(MARKER_LEN):
            tokens = tl.load(tokens_ptr + i + starts, starts < end - i, other=-1)
            found = tl.where(tokens == tl.load(marker_ptr + i), found, -1)
        last = tl.maximum(last, tl.max(found, axis=0))
    return last


@triton.jit
def find_markers_kernel(
    idx_mapping_ptr: tl.tensor,  # [num_reqs]
    budget_ptr: tl.tensor,  # [max_num_reqs]: negative for no budget
    history_ptr: tl.tensor,  # [max_num_reqs, max_model_len]
    history_stride: tl.tensor,
    history_len_ptr: tl.tensor,  # [max_num_reqs]
    last_start_ptr: tl.tensor,  # [max_num_reqs], updated
    last_end_ptr: tl.tensor,  # [max_num_reqs], updated
    scanned_ptr: tl.tensor,  # [max_num_reqs], updated
    start_marker_ptr: tl.tensor,  # [START_LEN]
    end_marker_ptr: tl.tensor,  # [NATURAL_END_LEN]
    START_LEN: tl.constexpr,
    NATURAL_END_LEN: tl.constexpr,
    MAX_LEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Search the tokens that are new since the last call for the start and end of thinking."""
    req_idx = tl.load(idx_mapping_ptr + tl.program_id(0)).to(tl.int64)
    if tl.load(budget_ptr + req_idx) >= 0:
        tokens_ptr = history_ptr + req_idx * history_stride
        end = tl.load(history_len_ptr + req_idx)
        scanned = tl.load(scanned_ptr + req_idx)
        rewound = scanned > end
        begin = tl.where(rewound, 0, scanned)

        last = tl.where(rewound, -1, tl.load(last_start_ptr + req_idx))
        last = _last_match(tokens_ptr, begin, end, start_marker_ptr, last, START_LEN, BLOCK)
        tl.store(last_start_ptr + req_idx, last)

        last = tl.where(rewound, -1, tl.load(last_end_ptr + req_idx))
        last = _last_match(tokens_ptr, begin, end, end_marker_ptr, last, NATURAL_END_LEN, BLOCK)
        tl.store(last_end_ptr + req_idx, last)

        # The last few tokens may be the first of a marker, so they are read again.
        tl.store(scanned_ptr + req_idx, tl.maximum(end - MAX_LEN + 1, 0))
