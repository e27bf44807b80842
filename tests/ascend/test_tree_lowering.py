"""The tree kernels get through Huawei's compiler at the largest sizes."""

import pytest
import torch

from tests.ascend.test_lowering import assert_all_lower, recording
from vllm_accel.drafters.tree import kernels
from vllm_accel.drafters.tree.storage import TreeStorage


def select(kernel, device, depth, half, *others):
    """The trees of a random pool, in which no node outranks its parent. Some tie or are missing."""
    torch.manual_seed(depth)
    size = (2, depth, 2 * half)
    tokens, parents = torch.randint(1000, size).int(), torch.randint(2 * half, size).int()
    scores = -torch.randint(4, size).float().masked_fill(torch.rand(size) < 0.2, torch.inf)
    parents[:, :, 0] = scores[:, :, 0] = 0
    for level in range(1, depth):
        scores[:, level] += scores[:, level - 1].gather(1, parents[:, level].long())
    storage = TreeStorage(3, 8, device)
    inputs = [x.to(device) for x in (torch.tensor([2, -1]), tokens, parents, scores)]
    pool = 1 << (depth * 2 * half - 1).bit_length()
    kernel[(2,)](storage.nodes, storage.ancestors, *inputs, depth, half, pool, *others)
    return storage.nodes.cpu(), storage.ancestors.cpu()


@pytest.mark.parametrize(("depth", "half"), [(1, 4), (3, 4), (5, 16)])
def test_selecting_in_turn_gives_the_same_trees(device, monkeypatch, depth, half):
    ours = select(kernels.select_in_turn_kernel, device, depth, half, 63)
    monkeypatch.delenv("VLLM_ACCEL_SIM_TRITON_LOG", raising=False)  # this one need not lower
    for actual, expected in zip(
        ours, select(kernels.select_kernel, device, depth, half), strict=True
    ):
        assert expected[2].any() and torch.equal(actual, expected)


def test_the_widest_and_deepest_tree_lowers(device):
    ints, longs, floats = (
        torch.zeros(1, dtype=dtype, device=device)
        for dtype in (torch.int32, torch.int64, torch.float32)
    )
    with recording() as launches:
        select(kernels.select_in_turn_kernel, device, 16, 16, 63)
        kernels.add_branches_kernel[1, 1](ints, ints, floats, ints, ints, 16, 16, 16)
        kernels.grow_kernel[(1,)](
            *(ints, ints, floats, floats, longs, longs, longs, ints, 2, ints, *[longs] * 4),
            *(ints, longs, 1, 16, 8, 8),
            BLOCK_SIZE=128,
            COUNT=93,  # the candidates of Qwen3.5's lean LM head
            PADDED_COUNT=128,
            PADDED_WIDTH=8,
            HALF=16,
        )
    assert len(launches) == 3
    assert_all_lower(launches)
