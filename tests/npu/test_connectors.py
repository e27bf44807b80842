"""What the NPU changes in vLLM's Mooncake connector. tests/device has the transfers."""

from types import SimpleNamespace

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import (
    MooncakeConnectorWorker,
)
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec
from vllm.v1.worker import utils

from tests.npu.configs import connector, make_config
from vllm_accel.compat import mooncake

ALIGNMENT = 2 << 20


@pytest.mark.parametrize(("given", "used"), [({}, "ascend"), ({"mooncake_protocol": "tcp"}, "tcp")])
def test_the_default_transport_is_ascends(tmp_path, given, used):
    transfer = make_config(tmp_path, **connector(**given)).kv_transfer_config
    assert transfer.get_from_extra_config("mooncake_protocol", None) == used


@pytest.mark.parametrize("size", [512, ALIGNMENT, 3 * ALIGNMENT - 512])
def test_the_registered_region_is_aligned_and_holds_the_whole_cache(monkeypatch, size):
    monkeypatch.setattr(utils, "_allocate_kv_cache_buffer", utils._allocate_kv_cache_buffer)
    regions = vars(MooncakeConnectorWorker)["_memory_regions"]
    monkeypatch.setattr(MooncakeConnectorWorker, "_memory_regions", regions)
    mooncake.register_aligned_memory.__wrapped__()
    cache = utils._allocate_kv_cache_buffer(size, torch.device("npu"))
    start, length = cache.untyped_storage().data_ptr(), cache.untyped_storage().nbytes()
    (region,) = MooncakeConnectorWorker._memory_regions([start], [length])
    assert region.base_addr % ALIGNMENT == region.length % ALIGNMENT == 0
    assert start <= region.base_addr == cache.data_ptr()
    assert cache.data_ptr() + size <= region.base_addr + region.length <= start + length


def test_only_latent_caches_go_to_a_server_with_other_ranks():
    mooncake.refuse_to_split_heads()
    sizes = {"block_size": 128, "num_kv_heads": 1, "head_size": 64, "dtype": torch.bfloat16}
    specs = {"target": MLAAttentionSpec(**sizes), "drafter": AttentionSpec(**sizes)}
    worker = SimpleNamespace(tp_size=2, _layer_specs=specs)
    regions = [SimpleNamespace(layer_name=name) for name in specs]
    why_not = MooncakeConnectorWorker._validate_head_resharding_layout
    assert why_not(worker, 2, regions) is None
    assert why_not(worker, 1, regions[:1]) is None
    assert "unequal tensor parallelism" in why_not(worker, 1, regions)
