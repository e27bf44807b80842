"""Scenarios in which a ring of updates could be lost, and a way to run them on the simulator."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

from tests.device.kit import conditions, settings
from tests.device.kit.checks import EAGER_SAMPLER, ROUND
from tests.device.kit.records import Ask, prompt
from vllm_accel.simulator import control

LOGPROBS = {"logprobs": 5}


@contextmanager
def as_on_a_gpu(host):
    """At start-up. No chip compiles ReplaySSM's kernels, but the simulator interprets them.

    So it can run them with our shared code, under real capture and replay.
    """
    with ExitStack() as stack:
        if control.is_active():
            from vllm_accel.backends.cuda.delta_rule import replayssm_verify as ours
            from vllm_accel.backends.npu import kernels, refusals
            from vllm_accel.backends.npu.backend import NpuBackend

            os.environ.pop("VLLM_ACCEL_SIM_TRITON_LOG", None)  # These launches need not lower.
            able = replace(NpuBackend.capabilities, replayssm=True)
            stack.enter_context(patch.object(NpuBackend, "capabilities", able))
            stack.enter_context(patch.object(NpuBackend, "replayssm_verify", lambda _: ours))
            # The worker checks its configuration again, also after the start.
            flags = refusals.settings.flags
            refusals.settings.flags = lambda use_replayssm=None, **others: flags(**others)
            # Its stand-in knows of no ring.
            del kernels.REPLACEMENTS["vllm.v1.worker.mamba_utils.postprocess_mamba_fused_kernel"]
        yield


def check(engine, asks, *during, steady=None):
    """A forgotten token seldom changes the best one, so the logprobs are judged too."""
    asks = [replace(ask, sampling=LOGPROBS | ask.sampling) for ask in asks]
    run = engine.check(asks, *during, steady=steady)
    for reply in run.replies:
        settings.check_logprobs(engine, reply, reply.ask.sampling["logprobs"])
    return run


class Rings:
    """For any engine with ReplaySSM. Its `max_logprobs` must be over 20."""

    def test_the_ring_wraps_while_requests_come_and_go(self, engine):
        """Three requests are padded to six, and the later ones take over blocks with full rings."""
        asks = [Ask(prompt(3), 40), *(Ask(prompt(2 + i), 11, start=3 * i) for i in range(5))]
        run = check(engine, asks, conditions.lagging_device)
        assert any(step.steady and step.requests == 3 for step in run.steps)

    def test_vllms_sampler_commits_to_the_ring(self, engine):
        asks = [Ask(prompt(4), 14, sampling={"logprobs": 21}), Ask(prompt(5), 30)]
        check(engine, asks, steady=[EAGER_SAMPLER, ROUND])


class ChunksOfOneToken:
    def test_the_next_chunk_of_a_prompt_remembers_them(self, engine):
        """vLLM runs them as decodes. The first prompt is alone, and the others have company."""
        asks = [Ask(prompt(9), 24), Ask(prompt(9, 1), 4, start=8), Ask(prompt(9, 2), 4, start=8)]
        check(engine, asks, partial(prompts_cut_at, (3, 4, 5, 6, 7)))


def prompts_cut_at(positions, host):
    """As the token budget or an image may cut them."""
    clip = host.scheduler._clip_prefill_chunk_end

    def cut(request, computed, tokens):
        later = [at - computed for at in positions if computed < at < request.num_prompt_tokens]
        return min([clip(request, computed, tokens), *later])

    return patch.object(host.scheduler, "_clip_prefill_chunk_end", cut)
