"""The kernels of lookup and of block drafters get through Huawei's compiler at real sizes."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.ascend.test_lowering import assert_all_lower, lower, recording
from tests.device.kit.launches import (
    launch_block_kernels,
    launch_lookup_kernels,
    launch_successor_kernels,
)


@pytest.mark.extended  # `make test` lowers the same kernels at a size that its tests launch.
def test_lookup_alone_and_the_store_lower(device):
    with recording() as launches:
        launch_lookup_kernels(device)
    assert len({launch["name"] for launch in launches}) == 4
    assert_all_lower(launches)


def test_the_kernels_of_the_table_of_successors_lower(device):
    with recording() as launches:
        launch_successor_kernels(device)
    assert len({launch["name"] for launch in launches}) == 3
    assert_all_lower(launches, load_masks=True)


def block_inputs(device, anchor_drafts):
    """Everything that vLLM's function writes, for a prompt's chunk, two rounds and an empty row."""
    from vllm.v1.worker.gpu.input_batch import InputBuffers
    from vllm.v1.worker.gpu.spec_decode.dflash import speculator

    def tensor(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype).to(device)

    longs, query_len = partial(tensor, dtype=torch.int64), 4 - anchor_drafts
    batch = SimpleNamespace(
        num_reqs=3,
        num_scheduled_tokens=np.array([140, 4, 4]),
        idx_mapping=longs([2, 0, 3]),
        query_start_loc=tensor([0, 140, 144, 148]),
        positions=longs([*range(140), *range(125, 129), *range(378, 382)]),
    )
    inputs, written = InputBuffers(4, 160, device), [longs([7] * 160) for _ in range(6)]
    settings = [tensor([0.0] * 4, torch.float32), longs([0] * 4)]
    speculator.prepare_dflash_inputs(
        *(inputs, *written, *settings, batch, tensor([0, 2, 4]), tensor([0, 2, 0])),
        *(longs([10, 11, 12, 13]), tensor([20, 21, 22, 23])),
        *(tensor([0.5, 0.0, 0.7, 0.9], torch.float32), longs([5, 0, 6, 8])),
        tensor([[4, 5, 0], [6, 7, 0], [0, 8, 9], [0, 0, 0]]),
        *(128, 256, 0, 1, 1, 99, query_len, 3, 4, 160, 384, anchor_drafts),
    )
    queries = (inputs.input_ids, inputs.positions, inputs.is_padding, written[0])
    others = (*written[1:], *settings, inputs.query_start_loc, inputs.seq_lens)
    return [x[: 4 * query_len].tolist() for x in queries] + [x.tolist() for x in others]


@pytest.mark.parametrize("anchor_drafts", [False, True])
def test_a_blocks_inputs_are_vllms(device, stock, anchor_drafts):
    with stock():
        expected = block_inputs(device, anchor_drafts)
    assert block_inputs(device, anchor_drafts) == expected


def test_vllms_kernel_for_them_does_not_lower(device, stock):
    with stock(), recording() as launches:
        block_inputs(device, False)
    assert "loses its mask" in str(lower(launches, False))


def test_a_block_drafters_kernels_lower(device):
    with recording() as launches:
        launch_block_kernels(device)
        block_inputs(device, False)
    assert len({launch["name"] for launch in launches}) == 3
    assert_all_lower(launches, load_masks=True)
