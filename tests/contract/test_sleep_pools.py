"""Sleep frees only what was allocated inside vLLM's memory pools."""

from contextlib import contextmanager
from unittest.mock import MagicMock, patch

import pytest
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu import model_runner

from vllm_accel.worker.v2.model_runner import AccelModelRunner


class Loading(Exception):
    """Ends the load at the point where the weights would be allocated."""


def test_the_weights_load_inside_their_pool():
    open_pools = []

    @contextmanager
    def pool(tag):
        open_pools.append(tag)
        try:
            yield
        finally:
            open_pools.remove(tag)

    def load(_config):
        raise Loading(list(open_pools))

    runner = AccelModelRunner.__new__(AccelModelRunner)
    runner.vllm_config = runner.eplb = MagicMock()
    worker = MagicMock(model_runner=runner, _maybe_get_memory_pool_context=pool)
    with (
        patch.object(gpu_worker, "set_current_vllm_config"),
        patch.multiple(model_runner, DeviceMemoryProfiler=MagicMock(), get_model_loader=load),
        pytest.raises(Loading) as loading,
    ):
        gpu_worker.Worker.load_model(worker)
    assert loading.value.args == (["weights"],)
