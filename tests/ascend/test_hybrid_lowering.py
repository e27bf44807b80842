"""Qwen3.5's kernels get through Huawei's compiler at real sizes."""

import pytest
import torch
from vllm.v1.worker import mamba_utils

from tests.ascend.test_lowering import assert_all_lower, recording
from tests.ascend.toolchain import lower
from tests.npu.moves import Moves
from tests.npu.recurrent import Row, recurrent_layer
from vllm_accel.backends.npu.kernels.delta_net import TILES

PREFILL = {name.partition(":")[2] for name in TILES}


@pytest.mark.parametrize(
    ("k", "settings"),
    [
        (3, {"heads": (16, 32)}),  # Qwen3.5-9B
        (0, {"heads": (8, 24), "dtype": "float16", "state": "float16"}),  # half of Qwen3.5-27B
    ],
)
def test_a_recurrent_layer_lowers(device, tmp_path, k, settings):
    with recurrent_layer(tmp_path, k, head_size=128, **settings) as layer, recording() as launches:
        layer.run([Row(0, 5)])
        layer.run([Row(0, k + 1, decodes=True)])
        layer.run([Row(0, 1, decodes=True), Row(1, 70)])
    assert {launch["name"] for launch in launches} > PREFILL
    assert_all_lower(launches)


def test_moving_states_between_blocks_lowers(device):
    with recording() as launches:
        Moves(0).step()
    assert len(launches) == 3
    assert_all_lower(launches)


def test_vllms_kernel_for_the_edge_of_a_block_does_not(device, stock):
    with stock(), recording() as launches:
        Moves(0).step()
        assert launches[-1]["name"] == mamba_utils.postprocess_mamba_fused_kernel.__name__
        assert "chained boolean" in lower(launches[-1:])[0]


@pytest.mark.parametrize("width", [768, 1152])
def test_the_vision_towers_position_embeddings_lower(device, width):
    from vllm.model_executor.models.qwen3_vl import triton_pos_embed_interpolate

    weight = torch.zeros(48 * 48, width, dtype=torch.bfloat16, device=device)
    with recording() as launches:
        triton_pos_embed_interpolate(weight, 1, 4, 6, 48, 2, weight.dtype)
    assert len(launches) == 1
    assert_all_lower(launches)
