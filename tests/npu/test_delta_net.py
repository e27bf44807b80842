"""Gated DeltaNet's convolution, prefill and recurrence, against its definition on the CPU."""

import random
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch_npu
from vllm.model_executor.warmup import qwen_triton_warmup

from tests.npu.recurrent import PAD, Row, recurrent_layer
from vllm_accel.backends.npu.kernels import recurrent
from vllm_accel.observability import startup


@pytest.fixture
def operator_calls(monkeypatch):
    for dtype in (torch.float32, torch.bfloat16):  # so that the trial call is not counted
        recurrent._operator_fault(dtype, torch.device("npu", 0))
    spy = Mock(wraps=torch_npu.npu_recurrent_gated_delta_rule)
    monkeypatch.setattr(torch_npu, "npu_recurrent_gated_delta_rule", spy)
    return spy.mock_calls


def decode(request, tokens, accepted=1):
    return Row(request, tokens, True, accepted)


class TestWithDrafts:
    @pytest.fixture(scope="class", params=[7, 8], ids=["torch_npu's operator", "Triton"])
    @classmethod
    def shared_layer(cls, request, tmp_path_factory):
        with recurrent_layer(tmp_path_factory.mktemp("layer"), request.param) as layer:
            yield layer

    @pytest.fixture
    def layer(self, shared_layer):
        shared_layer.clear()
        return shared_layer

    def test_the_state_is_float32(self, layer):
        assert layer.layer.kv_cache[1].dtype == torch.float32

    def test_chunks_of_a_prompt_carry_the_state_on(self, layer):
        layer.check(Row(0, 1), Row(1, 2), Row(2, 70))
        layer.check(Row(0, 1), Row(1, 64), Row(2, 2))
        layer.check(decode(0, 1), decode(1, 1), decode(2, 1))

    def test_a_step_resumes_from_the_last_accepted_token(self, layer, operator_calls):
        k = layer.layer.num_spec
        layer.check(Row(0, 5), Row(1, 3))
        layer.check(decode(0, k + 1), decode(1, k + 1))
        layer.check(decode(0, 1, accepted=k + 1), decode(1, 1, accepted=4))  # no drafts
        layer.check(decode(0, 4), decode(1, 2))
        layer.check(decode(1, 2, accepted=2), decode(0, 3, accepted=1))
        assert len(operator_calls) == (4 if k == 7 else 0)

    def test_a_new_request_ignores_what_its_blocks_hold(self, layer):
        layer.check(Row(0, 6), Row(1, 2))
        layer.check(decode(0, 3), decode(1, 3))
        layer.forget(0)
        layer.check(decode(1, 3, accepted=3), Row(0, 1, accepted=2))
        layer.check(decode(0, 2))

    def test_pad_rows_write_no_state(self, layer):
        layer.check(Row(0, 4))
        layer.pages[0] = 0  # as vLLM's null block is
        before = layer.pages.cpu()
        layer.check(decode(PAD, 3), decode(PAD, 3))
        assert torch.equal(layer.pages.cpu(), before)
        layer.check(decode(0, 3), decode(PAD, 3))

    def test_vllms_warm_up_can_call_the_update(self, layer):
        gdn, state = layer.layer, layer.layer.kv_cache[1]
        sizes = {"h": gdn.num_k_heads, "hv": layer.heads, "k": gdn.head_k_dim, "v": gdn.head_v_dim}
        config = SimpleNamespace(
            **sizes,
            conv_dtype=layer.dtype,
            state_dtype=state.dtype,
            state_stride_token=state.stride(0),
            a_log=gdn.A_log,
            dt_bias=gdn.dt_bias,
        )
        before = layer.pages.cpu()
        qwen_triton_warmup._warm_fused_sigmoid_gating_delta_rule_update_kernel(state.device, config)
        assert torch.equal(layer.pages.cpu(), before)

    def test_random_steps(self, layer):
        rng, drafted = random.Random(0), {}
        for _ in range(6):
            rows = []
            for request in rng.sample(range(4), 3):
                if request in drafted:
                    rows.append(
                        decode(request, rng.randint(1, 4), rng.randint(1, drafted[request]))
                    )
                else:
                    rows.append(Row(request, rng.randint(1, 12)))
                drafted[request] = rows[-1].tokens if rows[-1].decodes else 1
            layer.check(*rows)


@pytest.mark.parametrize(
    "settings",
    [{"head_size": 128}, {"heads": (2, 6), "dtype": "float16"}, {"state": "bfloat16"}],
    ids=["real head size", "float16", "bfloat16 state"],
)
def test_without_a_drafter(tmp_path, settings, operator_calls):
    with recurrent_layer(tmp_path, 0, **settings) as layer:
        layer.check(Row(0, 5))
        layer.check(decode(0, 1), Row(1, 3))
        layer.check(decode(1, 1), decode(0, 1), decode(PAD, 1))
    assert len(operator_calls) == (0 if "dtype" in settings else 2)


def refuses_float32(operator, q, k, v, state, **options):
    raise RuntimeError("call aclnnRecurrentGatedDeltaRule failed\nand so on")


def ignores_gaps(operator, q, k, v, state, **options):
    packed = state.as_strided(state.shape, torch.empty(state.shape, device="meta").stride())
    return operator(q, k, v, packed, **options)


def rounds_the_state(operator, q, k, v, state, **options):
    return operator(q, k, v, state.copy_(state.bfloat16()), **options)


@pytest.mark.parametrize("older", [refuses_float32, ignores_gaps, rounds_the_state])
def test_an_older_operator_is_left_alone_and_named(tmp_path, monkeypatch, older):
    operator = partial(older, torch_npu.npu_recurrent_gated_delta_rule)
    monkeypatch.setattr(torch_npu, "npu_recurrent_gated_delta_rule", operator)
    monkeypatch.setattr(recurrent, "_operator_fault", recurrent._operator_fault.__wrapped__)
    monkeypatch.setattr(startup, "_downgrades", {})
    with recurrent_layer(tmp_path, 0) as layer:
        layer.check(decode(PAD, 1))
    (cause,) = startup._downgrades
    assert "decodes on Triton kernels, because this CANN's operator" in cause
