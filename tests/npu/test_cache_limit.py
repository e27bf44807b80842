"""The KV cache stops growing where attention could address no more of it."""

import pytest
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from tests.npu.configs import make_config, model, qwen3_5


@pytest.mark.parametrize(
    ("arguments", "layout", "gib"),
    [
        # Four layers, each with 4 GiB of keys and 4 GiB of values.
        (model("qwen3", "Qwen3ForCausalLM"), "LHBNC", 32),
        # Three recurrent layers share the pages of one attention layer, whose keys span them all.
        (qwen3_5(linear_num_key_heads=2, linear_num_value_heads=4), "LBHNC", 4),
    ],
    ids=["dense", "hybrid"],
)
def test_the_largest_cache(backend, tmp_path, monkeypatch, arguments, layout, gib):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    config = make_config(tmp_path, **arguments)
    with set_current_vllm_config(config):
        init_worker_distributed_environment(config, 0, f"file://{tmp_path}/store", 0, "gloo")
        try:
            initialize_model(config)
            current_platform.update_block_size_for_backend(config)
            layers = get_kv_cache_layer_configs(config)
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()
    config.cache_config.kv_cache_layout = layout
    assert 0.999 * gib < backend.max_cache_bytes(config, layers) / 2**30 < gib
