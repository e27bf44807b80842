"""The lean drafter for DeepSeek's MTP, which has a plain `eh_proj` and a norm in its LM head."""

from unittest.mock import patch

import pytest

from tests.device.kit import checks, latent, lean, scenarios
from tests.device.kit.engine import Engine, Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended
SIZES = {"decode_cudagraph_capture_request_sizes": [1, 2]}
SIZES["prefill_cudagraph_capture_token_sizes"] = [32]
SETUP = Setup(
    Recipe("deepseek_v3", "mtp"),
    k=2,
    arguments={"max_num_seqs": 2, "max_num_batched_tokens": 32, "compilation_config": SIZES},
    speculation={"lean_drafter": True},
    on_cuda={"moe_backend": "triton"},
)


class ENGINE(Engine):
    models_class = latent.LatentModels


@pytest.fixture(autouse=True)
def rounding(engine):
    """The reference has the original weights."""
    with patch.object(checks, "TIE_MARGIN", 1.0 if engine.device.kind == "cuda" else 0.15):
        yield


def test_the_input_projection_and_the_lm_head_are_quantised(engine):
    (line,) = [line for line in engine.log.read_text().splitlines() if "drafter quantised" in line]
    assert "and the LM head (all" in line and "eh_proj" not in line


@scenarios.both_paths
def test_drafts(engine, path, steady):
    engine.check([Ask(prompt(5), 14), Ask(prompt(9), 8)], *path, steady=steady)


def test_a_reload_refreshes_the_copies(engine):
    engine.check([Ask(prompt(6), 10)], lean.reloaded)
