"""Conditions and tests for the fused target pass."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from tests.device.kit.records import Ask, prompt


def fused_wherever_it_agrees(host):
    """Engines that start side by side disturb each other's timing, and no test may hang on it."""
    from vllm_accel.target.trial import Verdict

    return patch.object(Verdict, "wins", property(lambda verdict: verdict.agrees))


def unfused_drafter(host):
    """For an engine whose drafts are judged as the lean drafter's, whichever pass is faster."""
    from vllm_accel.target.drafter import FusedDrafter

    return patch.object(FusedDrafter, "covers", lambda *_: False)


@contextmanager
def kernels_noted(host):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield
        torch.accelerator.synchronize()
    host.notes["kernels"] = {event.key for event in profile.key_averages()}


@pytest.mark.only_on("cuda")
class Fused:
    """For an engine that starts under `fused_wherever_it_agrees`."""

    def test_every_shape_agrees_with_vllms_pass(self, engine):
        shapes = engine.facts["report"]["fused_target"]
        assert shapes and all(shape["agrees"] for shape in shapes), shapes
        assert f"fused target pass: on for {len(shapes)} batch shapes" in engine.log.read_text()

    def test_the_graphs_hold_its_kernels(self, engine):
        run = engine.check([Ask(prompt(9), 12)], kernels_noted)
        assert "_norm_kernel" in run.notes["kernels"]


@pytest.mark.only_on("cuda")
class FusedDrafts:
    """For such an engine with Qwen3.5's MTP drafter, whose drafts `engine.check` then judges."""

    def test_every_shape_of_the_drafter_agrees_with_vllms_pass(self, engine):
        shapes = engine.facts["report"]["fused_drafter"]
        assert {1, engine.setup.k + 1} <= {shape["query_len"] for shape in shapes}
        assert all(shape["agrees"] for shape in shapes), shapes
        assert f"fused draft pass: on for {len(shapes)} batch shapes" in engine.log.read_text()
