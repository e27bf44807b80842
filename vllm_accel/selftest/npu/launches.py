"""What the kernels assume of triton-ascend."""

import torch
from vllm.triton_utils import tl, triton

from vllm_accel.selftest.compare import expect_equal
from vllm_accel.selftest.registry import check


@triton.jit
def _program_ids_kernel(ids_ptr: tl.tensor) -> None:
    program = tl.program_id(0)
    tl.store(ids_ptr + program, program)


@check("sampling in large batches, and silently", "lower --max-num-seqs to 32")
def large_grid(device: torch.device) -> None:
    """More programs than one launch has blocks, which `TRITON_ALL_BLOCKS_PARALLEL` allows."""
    ids = torch.full((65_600,), -1, dtype=torch.int32, device=device)
    _program_ids_kernel[(len(ids),)](ids)
    expect_equal(ids, torch.arange(len(ids)))
