"""What lookup refuses at start-up."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator

from vllm_accel.config.options import SpeculationOptions
from vllm_accel.errors import AccelError
from vllm_accel.worker.v2.spec_decode.speculator import AccelEagleSpeculator


@pytest.mark.parametrize(
    ("watermarker", "max_model_len", "cause"),
    [(object(), 64, "unwatermarked"), (None, 2**24 + 1, "--max-model-len")],
)
def test_what_the_kernels_cannot_serve(watermarker, max_model_len, cause):
    def start(speculator, *_):
        speculator.draft_watermarker, speculator.vocab_size = watermarker, 8

    config = SimpleNamespace(additional_config=SpeculationOptions(lookup=True).added_to({}))
    states = SimpleNamespace(max_model_len=max_model_len)
    with patch.object(EagleSpeculator, "__init__", start), pytest.raises(AccelError, match=cause):
        AccelEagleSpeculator(config, None, states, None, None)
