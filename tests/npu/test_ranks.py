"""What the configuration of several NPUs decides before any of them is opened."""

import os
from functools import partial
from unittest.mock import patch

import pytest
from torch_npu import npu
from transformers import AutoConfig

from tests.npu.configs import SHAPE, deepseek, llama, make_config, model, qwen3_moe
from vllm_accel.backends.base import current_backend
from vllm_accel.backends.npu.ranks import HCCL_MODE, hccl_mode, hccl_mode_warning
from vllm_accel.compilation import plan
from vllm_accel.compilation.sizes import describe_workload, plan_downgrade, settled_plan
from vllm_accel.errors import AccelError

EXPERTS = model("qwen3_moe", "Qwen3MoeForCausalLM")
TENSOR, DATA = {"tensor_parallel_size": 2}, {"data_parallel_size": 2}


def visible(devices):
    return patch.object(npu, "device_count", lambda: devices)


@pytest.mark.parametrize(
    ("arguments", "given", "mode", "graphs"),
    [
        ({}, "", "", 1800),
        (DATA, "", "", 1800),
        (llama(num_hidden_layers=80), "", "", 1600),
        (TENSOR, "", "AIV", 900),
        (TENSOR, "HOST", "HOST", 586),
        (TENSOR | {"distributed_executor_backend": "ray"}, "", "", 586),
        (DATA | EXPERTS, "", "", 586),
        (DATA | TENSOR | EXPERTS, "", "", 344),
        (DATA | TENSOR | EXPERTS, "AIV", "AIV", 344),
        (TENSOR | {"env": {"HCCL_DETERMINISTIC": "true"}}, "", "", 586),
    ],
)
def test_a_graphs_collectives_count_against_the_streams(tmp_path, arguments, given, mode, graphs):
    with visible(4), patch.dict(os.environ, {HCCL_MODE: given, **arguments.get("env", {})}):
        config = make_config(tmp_path, **arguments)
        assert current_backend().max_graphs(config) == graphs
        assert hccl_mode(config) == mode
        assert bool(hccl_mode_warning(config)) == (given == "AIV")


@pytest.mark.parametrize("given", [{}, {"PYTORCH_ALLOC_CONF": "max_split_size_mb:128"}])
def test_torch_npu_gets_one_variable_with_allocator_settings(given):
    with patch.dict(os.environ, given):
        os.environ.pop("PYTORCH_NPU_ALLOC_CONF", None)
        current_backend().set_up_process()
        settings = {name: value for name, value in os.environ.items() if "ALLOC_CONF" in name}
    assert settings == (given or {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"})


def shaped(make, layers, hidden, inner, heads, kv_heads, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "head_dim": 128}
    counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return make(num_hidden_layers=layers, max_position_embeddings=32768, **sizes, **counts, **more)


QWEN3 = partial(model, "qwen3", "Qwen3ForCausalLM")
QWEN3_8B, QWEN3_32B = shaped(QWEN3, 36, 4096, 12288, 32, 8), shaped(QWEN3, 64, 5120, 25600, 64, 8)
LLAMA_70B = shaped(llama, 80, 8192, 28672, 64, 8)
QWEN3_235B = shaped(qwen3_moe, 94, 4096, 12288, 64, 4, num_experts=128, moe_intermediate_size=1536)

DEEPSEEK_V3 = shaped(deepseek, 61, 7168, 18432, 128, 128)


@pytest.mark.parametrize("graphs_per_size", [8, 11])
@pytest.mark.parametrize(
    ("shape", "tensor", "data", "k"),
    [
        (QWEN3_8B, 2, 1, "auto"),
        (QWEN3_32B, 4, 1, 0),
        (QWEN3_32B, 4, 1, 3),
        (LLAMA_70B, 8, 1, "auto"),
        (QWEN3_235B, 16, 1, "auto"),
        (QWEN3_235B, 4, 4, 3),
        (DEEPSEEK_V3, 16, 1, 0),
    ],
)
def test_a_real_model_gets_a_plan_with_no_graph_flag(
    tmp_path, monkeypatch, shape, tensor, data, k, graphs_per_size
):
    monkeypatch.setattr(plan, "GRAPHS_PER_DECODE_SIZE", graphs_per_size)
    arguments = {"tensor_parallel_size": tensor, "data_parallel_size": data}
    arguments |= {"max_num_seqs": 256, "max_num_batched_tokens": 2048}
    if k:
        (head := tmp_path / "drafter").mkdir()
        settings = SHAPE | shape["model"] | llama(num_hidden_layers=1)["model"]
        AutoConfig.for_model(**settings).to_json_file(head / "config.json", use_diff=False)
        depth = (
            {"method": "auto"} if k == "auto" else {"method": "eagle", "num_speculative_tokens": k}
        )
        arguments |= {"speculative_config": {"model": str(head), **depth}, "load_format": "dummy"}
    with visible(16):
        config = make_config(tmp_path, **shape, **arguments)

    settled, mode = settled_plan(config), config.compilation_config.cudagraph_mode
    assert settled.num_graphs(describe_workload(config)) <= current_backend().max_graphs(config)
    assert settled.decode_requests[-1] == 256
    assert mode.name == ("FULL_AND_PIECEWISE" if settled.mixed_tokens else "FULL_DECODE_ONLY")
    assert max(settled.mixed_tokens, default=0) >= 768 or "run eagerly" in plan_downgrade(config)


@pytest.mark.parametrize("arguments", [TENSOR, DATA])
def test_two_ranks_need_two_visible_devices(tmp_path, arguments):
    with visible(1), pytest.raises(AccelError, match="2 ranks on this host, 1 visible"):
        make_config(tmp_path, **arguments)


@pytest.mark.parametrize(
    "arguments",
    [TENSOR | {"distributed_executor_backend": "ray"}, DATA | {"data_parallel_size_local": 1}],
)
def test_ranks_on_other_hosts_need_no_device_here(tmp_path, arguments):
    with visible(1):
        assert make_config(tmp_path, **arguments).parallel_config.world_size_across_dp == 2
