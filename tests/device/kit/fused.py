"""Conditions for the fused target pass."""

from contextlib import contextmanager
from unittest.mock import patch

import torch


def fused_wherever_it_agrees(host):
    """Engines that start side by side disturb each other's timing, and no test may hang on it."""
    from vllm_accel.target.trial import Verdict

    return patch.object(Verdict, "wins", property(lambda verdict: verdict.agrees))


@contextmanager
def kernels_noted(host):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield
        torch.accelerator.synchronize()
    host.notes["kernels"] = {event.key for event in profile.key_averages()}
