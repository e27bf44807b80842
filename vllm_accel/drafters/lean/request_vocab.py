"""For each request, the tokens of its prompt and reply that the frequent vocabulary lacks.

A request's drafts depend on its own text alone, so a seeded request repeats.
"""

from collections.abc import Sequence

import numpy as np
import torch
from vllm.triton_utils import tl, triton
from vllm.utils.torch_utils import async_tensor_h2d

CAPACITY = 1024


@triton.jit
def _add_recent_kernel(
    table_ptr,  # [max_num_reqs, 1 + CAPACITY]
    row_of_ptr,  # [vocab_size]
    idx_mapping_ptr,  # [rows]
    input_ids_ptr,
    query_start_loc_ptr,  # [rows + 1]
    last_indices_ptr,  # [rows]
    vocab_size,
    RECENT: tl.constexpr,
    CAPACITY: tl.constexpr,
):
    row = tl.program_id(0)
    req_idx = tl.load(idx_mapping_ptr + row)
    if req_idx >= 0:
        table_ptr += req_idx * (1 + CAPACITY)
        places = tl.arange(0, CAPACITY)
        count = tl.load(table_ptr)
        held = tl.load(table_ptr + 1 + places)
        end = tl.load(last_indices_ptr + row).to(tl.int32) + 1
        for index in range(tl.maximum(tl.load(query_start_loc_ptr + row), end - RECENT), end):
            # An image's placeholder may lie outside the vocabulary.
            token = tl.minimum(tl.maximum(tl.load(input_ids_ptr + index), 0), vocab_size - 1)
            head_row = tl.load(row_of_ptr + token)
            if head_row >= 0:
                known = tl.max(((held == head_row) & (places < count)).to(tl.int32), axis=0)
                held = tl.where(places == count % CAPACITY + known * CAPACITY, head_row, held)
                count += 1 - known
        tl.store(table_ptr + 1 + places, held)
        tl.debug_barrier()  # every thread has read the count
        tl.store(table_ptr, count)


class RequestVocab:
    """A ring of LM head rows for each request. When it is full, the oldest is dropped."""

    def __init__(self, max_num_reqs: int, vocab_size: int, device: torch.device) -> None:
        # [max_num_reqs, 1 + CAPACITY] How many rows ever entered, then the ring.
        self.table = torch.zeros(max_num_reqs, 1 + CAPACITY, dtype=torch.int32, device=device)
        # [vocab_size] A token's LM head row, or -1 if it needs no place here.
        self._row_of_np = np.full(vocab_size, -1, dtype=np.int32)
        self._row_of = torch.tensor(self._row_of_np, device=device)

    def set_rare_tokens(self, tokens: np.ndarray, head_rows: np.ndarray) -> None:
        """From now on, these are the tokens that the frequent vocabulary lacks."""
        self._row_of_np.fill(-1)
        self._row_of_np[tokens] = head_rows
        self._row_of.copy_(torch.from_numpy(self._row_of_np))

    def add_request(self, req_idx: int, prompt: Sequence[int]) -> None:
        """Start from the prompt. The device never sees the part that the prefix cache holds."""
        rows = self._row_of_np.take(np.asarray(prompt, dtype=np.intp), mode="clip")
        latest_first = rows[rows >= 0][::-1]
        places = np.sort(np.unique(latest_first, return_index=True)[1])[:CAPACITY]
        entry = np.array([len(places), *latest_first[places][::-1]], dtype=np.int32)
        async_tensor_h2d(entry, out=self.table[req_idx, : len(entry)])

    def add_recent(
        self,
        idx_mapping: torch.Tensor,
        input_ids: torch.Tensor,
        query_start_loc: torch.Tensor,
        last_indices: torch.Tensor,
        recent: int,
    ) -> None:
        """Add the `recent` tokens of each query that end at its last index."""
        _add_recent_kernel[(len(idx_mapping),)](
            self.table,
            self._row_of,
            idx_mapping,
            input_ids,
            query_start_loc,
            last_indices,
            len(self._row_of),
            RECENT=recent,
            CAPACITY=self.table.shape[1] - 1,
        )
