"""The checks of `vllm-accel selftest` pass, and fail when a fault is planted."""

import os
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch_npu import npu
from vllm.platforms import current_platform
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample import gumbel

from vllm_accel.selftest.device import opened_device, run_check
from vllm_accel.selftest.process import Rank
from vllm_accel.selftest.registry import Skipped, checks_of
from vllm_accel.simulator import control

# The checks bind names that these replace.
current_platform.device_backend().set_up_process()
current_platform.register_triton_kernel_overrides()
CHECKS = {c.description.name: c for c in checks_of("npu") if not c.description.all_ranks}
planted = pytest.mark.skipif(not control.is_active(), reason="plants a fault in the simulator")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rank = Rank(0, 1, tmp_path_factory.mktemp("selftest") / "store")
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"), opened_device(rank) as device:
        yield lambda name: run_check(CHECKS[name], device)


@pytest.fixture(autouse=True)
def device_far_behind_the_host():
    with control.configured(lazy=True) if control.is_active() else nullcontext():
        yield
        npu.synchronize()


@pytest.mark.parametrize("name", CHECKS)
def test_the_check_passes(run, name):
    try:
        run(name)
    except Skipped as reason:
        pytest.skip(str(reason))


@triton.jit
def lower_half_only(seed, pos, offset):
    """What the uniform becomes when the hash's shifts are signed."""
    bits = gumbel.murmur3_hash32(seed, pos, offset) & 0xFFFF
    return (bits.to(tl.int32).to(tl.float32) + 0.5) / 131072


@planted
def test_a_biased_sampler_is_caught(run, monkeypatch):
    monkeypatch.setattr(gumbel, "murmur3_uniform32", lower_half_only)
    with pytest.raises(AssertionError, match=r"probability 0\.700 and was drawn with 0\.7[5-9]"):
        run("sampling.distribution")


@planted
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        (
            "attention.causal",
            lambda options: {"sparse_mode": 4, "pre_tokens": 300, "next_tokens": 0},
        ),
        ("attention.sliding_window", lambda options: {"pre_tokens": options["pre_tokens"] + 1}),
    ],
)
def test_a_wrong_attention_mask_is_caught(run, monkeypatch, name, fault):
    operator = torch.ops.npu.npu_fused_infer_attention_score
    attend = operator.out
    monkeypatch.setattr(
        operator, "out", lambda *x, **options: attend(*x, **options | fault(options))
    )
    with pytest.raises(AssertionError, match="not close"):
        run(name)


@planted
def test_a_missed_update_is_caught(run, monkeypatch):
    """One site's update in five is rewritten with the lengths that it had."""
    operator = torch.ops.npu.npu_fused_infer_attention_score
    attend, last, calls = operator.out, {}, iter(range(1, 10**6))

    def forgetful(*inputs, **options):
        site = options["out"][0].data_ptr(), inputs[1].data_ptr()
        if next(calls) % 5 or site not in last:
            last[site] = options["actual_seq_lengths_kv"]
        return attend(*inputs, **options | {"actual_seq_lengths_kv": last[site]})

    monkeypatch.setattr(operator, "out", forgetful)
    with pytest.raises(AssertionError, match="not close"):
        run("attention.graph_updates")
