"""MiMo (Qwen2 with an MTP layer) in fp16, with one draft. On CUDA, with Triton attention."""

import pytest

from tests.device.kit import scenarios
from tests.device.kit.engine import Setup
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended
SETUP = Setup(
    Recipe("qwen2", "mtp", head_size=256),
    k=1,
    arguments={"max_num_seqs": 3, "dtype": "float16"},
    on_cuda={"attention_backend": "TRITON_ATTN"},
)


class TestMtp(scenarios.Speculation, scenarios.RoundCounts):
    pass


@pytest.mark.only_on("cuda")
def test_the_chosen_attention_backend_is_used(engine):
    assert engine.facts["attention"] == {"TRITON_ATTN"}
