"""More graphs than an NPU has streams for: refused beforehand, or explained when they run out."""

from unittest.mock import Mock

import pytest
import torch

from tests.npu.configs import eagle, llama, make_config, model
from vllm_accel.backends.npu.backend import NpuBackend
from vllm_accel.compilation import manager
from vllm_accel.compilation.shortage import shortage_explained
from vllm_accel.compilation.sizes import describe_workload, plan_downgrade
from vllm_accel.errors import AccelError
from vllm_accel.simulator import control

MANY = {"cudagraph_capture_sizes": list(range(1, 301))}


@pytest.mark.parametrize("sizes", [MANY, {"max_cudagraph_capture_size": 8192}], ids=["list", "max"])
def test_the_older_size_settings_are_held_to_the_limit(tmp_path, sizes):
    limits = {"max_num_seqs": 32, "max_num_batched_tokens": 8192}
    with pytest.raises(AccelError, match="this device holds 1800.*FULL_DECODE_ONLY"):
        make_config(tmp_path, compilation_config=dict(sizes), **limits, **eagle())


def test_the_cure_works(tmp_path):
    graphs = MANY | {"cudagraph_mode": "FULL_DECODE_ONLY"}
    config = make_config(tmp_path, compilation_config=graphs, max_num_seqs=32, **eagle())
    assert config.compilation_config.decode_cudagraph_capture_request_sizes == [*range(1, 33)]


@pytest.mark.skipif(not control.is_active(), reason="needs the simulator's quota of streams")
def test_torch_npus_own_errors_are_recognised():
    def explained(match):
        return pytest.raises(AccelError, match=match)

    device, stream = NpuBackend.capabilities, torch.npu.Stream()
    with explained("out of memory"), shortage_explained("testing", device):
        torch.empty(1 << 40, dtype=torch.uint8, device="npu")
    with (
        explained("out of streams.*fewer capture sizes"),
        shortage_explained("testing", device),
        control.configured(stream_quota=1),
        torch.npu.stream(stream),
    ):
        torch.npu.NPUGraph().capture_begin()
    torch.accelerator.empty_cache()  # which refuses if the allocator thinks that a capture is on


def test_the_plan_counts_the_activations_of_each_chosen_expert(tmp_path):
    def bytes_per_token(chosen):
        (folder := tmp_path / str(chosen)).mkdir()
        shape = {"num_experts": 8, "num_experts_per_tok": chosen, "moe_intermediate_size": 64}
        config = make_config(folder, **model("qwen3_moe", "Qwen3MoeForCausalLM", **shape))
        return describe_workload(config).activation_bytes_per_token

    assert bytes_per_token(4) - bytes_per_token(2) == 2 * 2 * (2 * 128 + 3 * 64)


def test_the_start_up_table_names_what_a_plan_gave_up(tmp_path, monkeypatch):
    monkeypatch.setattr(NpuBackend, "max_graphs", lambda *_: 100)
    config = make_config(tmp_path, max_num_seqs=16, **llama(num_hidden_layers=94))
    cause = "steps with a prompt run eagerly, because the device has streams for only 100 graphs"
    assert plan_downgrade(config) == cause
    assert config.compilation_config.cudagraph_mode.name == "FULL_DECODE_ONLY"

    monkeypatch.setattr(manager, "note_downgrade", note := Mock())
    manager.RoleGraphManager.capture(Mock(vllm_config=config), None)
    assert note.call_args.args[0] == cause
