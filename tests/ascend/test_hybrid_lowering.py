"""Qwen3.5's kernels get through Huawei's compiler at real sizes."""

import pytest
import torch
import torch_npu
from vllm.model_executor.layers.mamba.ops.gdn_replayssm import gdn_replayssm_verify

from tests.ascend.test_lowering import assert_all_lower, recording
from tests.ascend.toolchain import lower
from tests.npu.moves import Moves
from tests.npu.recurrent import Row, recurrent_layer
from vllm_accel.backends.npu.kernels import recurrent
from vllm_accel.backends.npu.kernels.delta_net import TILES

PREFILL = {name.partition(":")[2] for name in TILES}


@pytest.fixture(autouse=True)
def no_recurrent_operator(monkeypatch):
    """Launches are only recorded here, so it would get arguments that no kernel wrote."""
    monkeypatch.setattr(recurrent, "_operator_fault", lambda *_: None)
    monkeypatch.setattr(torch_npu, "npu_recurrent_gated_delta_rule", lambda q, k, v, *_, **__: v)


@pytest.mark.parametrize(
    ("k", "settings"),
    [
        (3, {"heads": (16, 32)}),  # Qwen3.5-9B
        # Half of Qwen3.5-27B.
        pytest.param(
            0,
            {"heads": (8, 24), "dtype": "float16", "state": "float16"},
            marks=pytest.mark.extended,
        ),
    ],
)
def test_a_recurrent_layer_lowers(device, tmp_path, k, settings):
    with recurrent_layer(tmp_path, k, head_size=128, **settings) as layer, recording() as launches:
        layer.run([Row(0, 5)])
        layer.run([Row(0, k + 1, decodes=True)])
        layer.run([Row(0, 1, decodes=True), Row(1, 70)])
    assert {launch["name"] for launch in launches} > PREFILL
    assert_all_lower(launches, load_masks=True)


def test_moving_states_between_blocks_lowers(device):
    with recording() as launches:
        Moves(0).step()
    assert len(launches) == 3
    assert_all_lower(launches, load_masks=True)


@pytest.mark.extended
def test_the_check_fails_vllms_kernels_that_we_replace(device, stock, tmp_path):
    """When one of these starts to pass, its replacement can go."""
    expected = {
        "_causal_conv1d_fwd_kernel": "no attribute 'cuda'",
        "_causal_conv1d_update_kernel": "no attribute 'cuda'",
        "_gather_initial_states_kernel": "no attribute 'cuda'",
        "_scatter_states_kernel": "no attribute 'cuda'",
        "postprocess_mamba_fused_kernel": "chained boolean",
    }
    with recurrent_layer(tmp_path, k=3) as layer, stock(), recording() as launches:
        Moves(0).step()
        layer.run([Row(0, 4, decodes=True), Row(1, 5)])
        by_name = {launch["name"]: launch for launch in launches}
        reasons = lower([by_name[name] for name in expected], load_masks=True)
    for (name, symptom), why in zip(expected.items(), reasons, strict=True):
        assert symptom in str(why), name


@pytest.mark.extended
def test_replayssm_does_not_lower(device):
    """When these start to pass, the NPU can have it, and drop its state for each draft."""

    def zeros(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=device)

    states = zeros(2, 32, 128, 128), zeros(2, 32, 12, 128), zeros(2, 16, 12, 128), zeros(2, 32, 12)
    ints, gates = zeros(64, dtype=torch.int32), zeros(128, 32, dtype=torch.bfloat16)
    qkv, out = gates.new_zeros(128, 8192), gates.new_zeros(128, 32, 128)
    with recording() as launches:
        for rows in (1, 32):  # Each takes another kernel.
            gdn_replayssm_verify(
                qkv,
                gates,
                gates,
                zeros(32),
                zeros(32),
                *states,
                ring_start=ints,
                num_committed=ints,
                slot_indices=ints[:rows],
                cu_seqlens=ints[: rows + 1],
                out=out,
                max_query_len=4,
                logical_window=8,
                scale=1.0,
            )
    narrow, wide = lower(launches, load_masks=True)
    assert "ub overflow" in str(narrow) and "a load loses its mask" in str(wide)


@pytest.mark.parametrize("width", [768, 1152])
def test_the_vision_towers_position_embeddings_lower(device, width):
    from vllm.model_executor.models.qwen3_vl import triton_pos_embed_interpolate

    weight = torch.zeros(48 * 48, width, dtype=torch.bfloat16, device=device)
    with recording() as launches:
        triton_pos_embed_interpolate(weight, 1, 4, 6, 48, 2, weight.dtype)
    assert len(launches) == 1
    assert_all_lower(launches, load_masks=True)
