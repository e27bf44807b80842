"""What the configuration of several NPUs decides before any of them is opened."""

from unittest.mock import patch

import pytest
from torch_npu import npu

from tests.npu.configs import make_config, model
from vllm_accel.backends.base import current_backend
from vllm_accel.errors import AccelError

EXPERTS = model("qwen3_moe", "Qwen3MoeForCausalLM")
TENSOR, DATA = {"tensor_parallel_size": 2}, {"data_parallel_size": 2}


def visible(devices):
    return patch.object(npu, "device_count", lambda: devices)


@pytest.mark.parametrize(
    ("arguments", "graphs"),
    [
        ({}, 1800),
        (DATA, 1800),
        (TENSOR, 600),
        (DATA | EXPERTS, 600),
        (DATA | TENSOR | EXPERTS, 360),
    ],
)
def test_a_graphs_collectives_count_against_the_streams(tmp_path, arguments, graphs):
    with visible(4):
        assert current_backend().max_graphs(make_config(tmp_path, **arguments)) == graphs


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
