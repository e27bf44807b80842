"""Faults to plant in a running NPU engine, to show that the checks would catch them."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

from tests.device.kit.conditions import managers_only


def skipped_update(host):
    """The drafter's decode steps keep their last lengths. Their events are still recorded."""
    from vllm_accel.backends.npu.graph_parameters import AclGraphParameters

    replay, last = AclGraphParameters.replay, {}

    def replay_stale(parameters, key, launch, lengths):
        def stale(step):
            return last.setdefault((key, step), lengths(step)) if step else lengths(step)

        replay(parameters, key, launch, stale)

    return patch.object(AclGraphParameters, "replay", replay_stale)


def no_wait_stream(host):
    stream = host.runner.cudagraph_manager.parameters._resources.update_stream
    wait = type(stream).wait_stream
    return patch.object(
        type(stream), "wait_stream", lambda self, other: self is stream or wait(self, other)
    )


def bound_lengths(host):
    """The host learns of rejections a step late, as vLLM's upper bound does. For one request."""
    lengths = host.runner.lengths
    expect, late = lengths.expect_rejections, [np.zeros(1, np.int32)]

    def expect_late(num_rejected, wait):
        wait()
        late.append(num_rejected.copy())
        expect(late.pop(0), wait)

    return patch.object(lengths, "expect_rejections", expect_late)


@contextmanager
def shared_draft_parameters(host):
    """One table for both draft roles, keyed by token count: 4 requests of 1 overwrite 1 of 4."""
    speculator = host.runner.speculator
    prefill = speculator.prefill_cudagraph_manager.parameters._sites
    decode = speculator.decode_cudagraph_manager.parameters._sites
    by_tokens = {shape.num_tokens: sites for shape, sites in [*prefill.items(), *decode.items()]}
    shared = {shape: by_tokens[shape.num_tokens] for shape in prefill}
    with managers_only(host), patch.dict(prefill, shared):
        yield


def stale_pad_rows(host):
    """The slots of pad tokens keep what an earlier batch left there."""
    tables = host.runner.block_tables
    compute = tables.compute_slot_mappings

    def compute_without_padding(*args, **kwargs):
        before = tables.slot_mappings.clone()
        slots = compute(*args, **kwargs)
        return slots.copy_(torch.where(slots < 0, before[:, : slots.shape[1]], slots))

    return patch.object(tables, "compute_slot_mappings", compute_without_padding)
