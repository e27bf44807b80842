"""Gemma 4 under `auto`, with the drafter that reads the target's cache."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers

from tests.device.kit import checks, conditions, families
from tests.device.kit.checks import EAGER_DRAFTER
from tests.device.kit.engine import Engine, Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.extended, pytest.mark.only_on("cuda")]
SIZES = {"decode_cudagraph_capture_request_sizes": [1, 4]}
SIZES["prefill_cudagraph_capture_token_sizes"] = [32]
SETUP = Setup(
    Recipe("gemma4_text", "gemma4"),
    k=3,
    arguments=families.SMALL | {"max_num_seqs": 4, "compilation_config": SIZES},
    auto=True,
)
TEXT = {
    "global_head_dim": 64,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "tie_word_embeddings": True,
}


class Gemma4Models(families.FamilyModels):
    """The drafter is random, and has no reference: vLLM's eager steps judge its drafts."""

    def __init__(self, recipe, samples_drafts):
        with patch.dict(families.FAMILIES, gemma4_text=families.Family(TEXT)):
            super().__init__(Recipe(recipe.family))
        for name, weight in self.target.named_parameters():
            if name.endswith("q_norm.weight"):  # Gemma 4 does not scale its attention scores.
                weight /= 8
        config = transformers.Gemma4AssistantConfig(
            text_config=transformers.Gemma4TextConfig(**families.SHAPE | TEXT),
            backbone_hidden_size=families.SHAPE["hidden_size"],
        )
        self._assistant = transformers.Gemma4AssistantForCausalLM(config).requires_grad_(False)
        for name, weight in self._assistant.named_parameters():
            if weight.dim() == 2:
                weight.normal_(std=weight.shape[1] ** -0.5)
            elif name.endswith("q_norm.weight"):
                weight /= 4

    def save(self, folder):
        super().save(folder)
        self._assistant.to(torch.bfloat16).save_pretrained(folder / "head")


class ENGINE(Engine):
    models_class = Gemma4Models


def test_a_round_drafts_as_vllms_eager_steps_do_beside_a_pad_row(engine):
    asks = [Ask(prompt(length), 12) for length in (3, 9, 14)]
    run = engine.check(asks)
    assert set(run.fallbacks) == {"prefill"}
    assert len({draft for round_ in run.rounds for draft in round_.drafts}) > 10
    eager = engine.check(asks, conditions.eager_drafter, steady=[EAGER_DRAFTER])
    checks.check_same_rounds(eager, run)


def test_the_depth_changes_on_the_fast_path(engine):
    depths = partial(conditions.scripted_depths, [3, 3, 0, 0, 2, 2, 1, 1])
    run = engine.check([Ask(prompt(5), 20), Ask(prompt(11), 14)], depths)
    assert {len(round_.drafts) for round_ in run.rounds} == {1, 2, 3}
    assert set(run.fallbacks) == {"prefill"}
