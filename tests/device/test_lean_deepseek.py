"""The lean drafter for DeepSeek's MTP, which has a plain `eh_proj` and a norm in its LM head."""

import copy
from unittest.mock import patch

import pytest
import torch

from tests.device.kit import latent, lean, scenarios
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
def rounded_reference(engine):
    drafter, device = copy.deepcopy(engine.models.drafter), engine.device
    projection = lean.rounded(drafter.projection(), device, bits=8)
    drafter.mix.weight.data = projection[:, drafter.width :]
    for name, layer in (*drafter.layer.named_modules(), ("head", drafter.head)):
        if isinstance(layer, torch.nn.Linear) and "kv_b_proj" not in name:
            layer.weight.data = lean.rounded(layer.weight, device)
    with patch.object(engine.models, "drafter", drafter):
        yield


def test_the_input_projection_and_the_lm_head_are_quantised(engine):
    (line,) = [line for line in engine.log.read_text().splitlines() if "drafter quantised" in line]
    assert "and the LM head (all" in line and "eh_proj" not in line


@scenarios.both_paths
def test_drafts(engine, path, steady):
    engine.check([Ask(prompt(5), 14), Ask(prompt(9), 8)], *path, steady=steady)


def test_a_reload_refreshes_the_copies(engine):
    engine.check([Ask(prompt(6), 10)], lean.reloaded)
