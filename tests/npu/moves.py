"""Requests near the edges of tiny blocks, with the hooks that move their recurrent states."""

import torch
from vllm.triton_utils import triton
from vllm.v1.worker import mamba_utils

BLOCK, K, SLOTS, COLUMNS, WIDTH = 4, 3, 48, 8, 16


class Moves:
    def __init__(self, seed):
        torch.manual_seed(seed)

        def ints(*values, dtype=torch.int32):
            return torch.tensor(values, dtype=dtype, device="npu")

        def between(low, high):
            return torch.randint(low, high + 1, (SLOTS,), dtype=torch.int32).npu()

        self.table = (1 + torch.randperm(SLOTS * COLUMNS)).view(SLOTS, -1).int().npu()
        self.conv = torch.randn(1 + SLOTS * COLUMNS, 3 + K, WIDTH).bfloat16().npu()
        self.recurrent = torch.randn(1 + SLOTS * COLUMNS, WIDTH).npu()
        self.slots = ints(*torch.randperm(SLOTS)[2:].tolist(), -1, dtype=torch.int64)
        self.computed, self.accepted = between(2, 10), between(1, K + 1)
        self.columns = (self.computed + between(0, 2) - 1) // BLOCK
        self.columns[self.slots[:1]] = -1  # a new request
        self.old_columns, self.offsets = between(0, 0), between(0, 0)
        self.sampled = between(1, K + 1)

        states = (self.conv, self.recurrent)
        self.hooks = mamba_utils.MambaSpecDecodeGPUContext(
            state_base_addrs=ints(*(x.data_ptr() for x in states), dtype=torch.int64),
            state_block_strides=ints(*(x[0].nbytes for x in states), dtype=torch.int64),
            state_elem_sizes=ints(2, 4),
            state_inner_sizes=ints(WIDTH, WIDTH, dtype=torch.int64),
            state_conv_widths=ints(3 + K, 0),
            state_group_indices=ints(0, 0),
            state_dim_row_count=ints(0, 0),
            state_dim_row_stride=ints(0, 0, dtype=torch.int64),
            block_size=BLOCK,
            num_states=2,
            mamba_group_ids=[0],
            num_groups=1,
            num_accepted_tokens_snapshot=between(0, 0),
            block_table_ptrs=ints(self.table.data_ptr(), dtype=torch.int64),
            aligned_index_block_table_ptrs=None,
            block_table_stride_req=COLUMNS,
            is_initialized=True,
        )

    def step(self):
        """What vLLM's hybrid model state does before and after a pass that verifies K drafts."""
        rows = len(self.slots)
        starts = (K + 1) * torch.arange(rows + 1, dtype=torch.int32, device="npu")
        mamba_utils.preprocess_mamba_align_fused_kernel[triton.cdiv(rows, 8),](
            self.slots,
            self.columns,
            self.computed,
            starts,
            self.accepted,
            self.old_columns,
            self.offsets,
            rows,
            BLOCK_SIZE=8,
            MAMBA_BLOCK_SIZE=BLOCK,
        )
        self.hooks.run_fused_precopy(rows, self.columns, self.old_columns, self.offsets, self.slots)
        self.computed += self.sampled
        self.hooks.run_fused_postprocess_align(
            rows, self.sampled, self.columns, self.computed, self.slots
        )

    def snapshot(self):
        names = ("conv", "recurrent", "columns", "old_columns", "offsets", "accepted", "sampled")
        return {name: getattr(self, name).cpu() for name in names}
