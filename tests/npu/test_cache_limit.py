"""The KV cache stops growing where attention could address no more of it."""

from unittest.mock import Mock

import pytest
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from tests.npu.configs import make_config, model, qwen3_5
from vllm_accel.observability import startup
from vllm_accel.worker.v2.worker import AccelWorker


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


@pytest.mark.parametrize(
    ("free", "by_hand", "taken"), [(3, None, 3), (9, None, 4), (9, 9 << 30, 9)]
)
def test_the_worker_takes_no_more_unless_told_to(monkeypatch, free, by_hand, taken):
    monkeypatch.setattr(startup, "_downgrades", {})
    worker = Mock()
    worker.backend.max_cache_bytes.return_value = 4 << 30
    worker.cache_config = Mock(kv_cache_memory_bytes=by_hand, num_gpu_blocks_override=None)
    assert AccelWorker._within_attention_limit(worker, free << 30) == taken << 30
    assert len(startup._downgrades) == (taken < free)
