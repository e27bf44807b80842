"""Gated DeltaNet's convolution, prefill and recurrence, against its definition on the CPU."""

import random

import pytest
import torch

from tests.npu.recurrent import PAD, Row, recurrent_layer

K = 9  # torch_npu's recurrent operator stops at 7 drafts


def decode(request, tokens, accepted=1):
    return Row(request, tokens, True, accepted)


class TestWithDrafts:
    @pytest.fixture(scope="class")
    @classmethod
    def shared_layer(cls, tmp_path_factory):
        with recurrent_layer(tmp_path_factory.mktemp("layer"), K) as layer:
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

    def test_a_step_resumes_from_the_last_accepted_token(self, layer):
        layer.check(Row(0, 5), Row(1, 3))
        layer.check(decode(0, K + 1), decode(1, K + 1))
        layer.check(decode(0, 1, accepted=K + 1), decode(1, 1, accepted=4))  # no drafts
        layer.check(decode(0, 4), decode(1, 2))
        layer.check(decode(1, 2, accepted=2), decode(0, 3, accepted=1))

    def test_a_new_request_ignores_what_its_blocks_hold(self, layer):
        layer.check(Row(0, 6), Row(1, 2))
        layer.check(decode(0, 3), decode(1, 3))
        layer.forget(0)
        layer.check(decode(1, 3, accepted=3), Row(0, 1, accepted=2))
        layer.check(decode(0, 2))

    def test_pad_rows_write_no_state(self, layer):
        layer.check(Row(0, 4))
        before = layer.pages.cpu()
        layer.check(decode(PAD, 3), decode(PAD, 3))
        assert torch.equal(layer.pages.cpu(), before)
        layer.check(decode(0, 3), decode(PAD, 3))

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
def test_without_a_drafter(tmp_path, settings):
    with recurrent_layer(tmp_path, 0, **settings) as layer:
        layer.check(Row(0, 5))
        layer.check(decode(0, 1), Row(1, 3))
        layer.check(decode(1, 1), decode(0, 1), decode(PAD, 1))
