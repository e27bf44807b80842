"""What lookup refuses at start-up."""

from types import SimpleNamespace

import pytest

from vllm_accel.config.options import SpeculationOptions
from vllm_accel.drafters.lookup.drafter import build_lookup
from vllm_accel.errors import AccelError
from vllm_accel.worker.v2.spec_decode.replacements import refuse_our_options


class NgramSpeculator:
    pass


def config(**switches):
    return SimpleNamespace(additional_config=SpeculationOptions(**switches).added_to({}))


@pytest.mark.parametrize("switch", ["lookup", "lean_drafter"])
def test_a_speculator_that_is_not_ours(switch):
    refuse_our_options(NgramSpeculator(), config())
    with pytest.raises(AccelError, match=f'NgramSpeculator.*Set "{switch}": false in'):
        refuse_our_options(NgramSpeculator(), config(**{switch: True}))


@pytest.mark.parametrize(
    ("watermarker", "max_model_len", "cause"),
    [(object(), 64, "unwatermarked"), (None, 2**24 + 1, "--max-model-len")],
)
def test_what_the_kernels_cannot_serve(watermarker, max_model_len, cause):
    speculator = SimpleNamespace(draft_watermarker=watermarker, vocab_size=8)
    with pytest.raises(AccelError, match=cause):
        build_lookup(speculator, SimpleNamespace(max_model_len=max_model_len))
