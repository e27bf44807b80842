"""vLLM's `shutdown` frees the device for the rest of a process, though the runner may live on."""

import weakref
from unittest.mock import MagicMock, patch

import pytest
import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_accel.worker.v2.model_runner import AccelModelRunner


@pytest.mark.parametrize("part", ["fused_target", "round", "accel_speculator", "trees"])
def test_the_runner_drops_each_part_that_holds_tensors(part):
    runner = AccelModelRunner.__new__(AccelModelRunner)
    runner.counters, runner.context = MagicMock(), MagicMock()
    setattr(runner, part, torch.zeros(1))
    tensor, alive = weakref.ref(getattr(runner, part)), []
    # vLLM empties the allocator's cache in there, so the tensor must be gone by then.
    with patch.object(GPUModelRunner, "shutdown", lambda _: alive.append(tensor() is not None)):
        runner.shutdown()
    assert alive == [False]
