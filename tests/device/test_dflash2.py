"""A DFlash2 drafter under `auto`, which drafts whole blocks with vLLM's own speculator."""

from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch

from tests.device.kit import block_scenarios, conditions, scenarios
from tests.device.kit.engine import Engine
from tests.device.kit.models import Models
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import VOCAB_SIZE

pytestmark = [pytest.mark.extended, pytest.mark.only_on("cuda")]
TAPS, GROUP, RANK = 2, 16, 16


def torch_top_k(host):
    """At start-up: FlashInfer's top-k would compile for minutes."""
    patch("vllm.model_executor.layers.logits_processor._flashinfer_topk", lambda: None).start()
    return nullcontext()


SETUP = block_scenarios.setup_of("dflash", speculation={}, at_start=(torch_top_k,))


class DFlash2Models(Models):
    """The convolutions pass their input on and the selector adds nothing, so DFlash judges it."""

    def save(self, folder):
        settings, weights = self.drafter.export()
        settings["architectures"] = ["DFlash2DraftModel"]
        settings["dflash_config"] |= {"conv_kernel_size": TAPS, "conv_group_size": GROUP}
        settings["dflash_config"] |= {"selector_rank": RANK, "selector_top_k": 16}
        width = self.recipe.hidden_size
        for layer in range(len(self.drafter.body.layers)):
            for name in (f"layers.{layer}.attention_conv", f"layers.{layer}.mlp_conv"):
                weights[f"{name}.base_kernel"] = torch.zeros(2, TAPS, width)
                weights[f"{name}.base_kernel"][:, 0] = 1
                outputs = 2 * TAPS * width // GROUP
                weights[f"{name}.kernel_projection.weight"] = torch.zeros(outputs, width)
        weights["candidate_selector.predecessor_codebook"] = torch.zeros(VOCAB_SIZE, RANK)
        weights["candidate_selector.successor_codebook"] = torch.zeros(VOCAB_SIZE, RANK)
        weights["candidate_selector.hidden_projection.weight"] = torch.zeros(RANK, width)
        with patch.object(self.drafter, "export", lambda: (settings, weights)):
            super().save(folder)


class ENGINE(Engine):
    models_class = DFlash2Models


@block_scenarios.both_paths
def test_drafts_as_the_batch_and_the_depth_change(engine, path, steady):
    asks = scenarios.one_and_four(engine.block_size, visitors=2)
    depths = partial(conditions.scripted_depths, [3, 3, 3, 0, 0, 2, 2, 1, 1, 3, 3])
    run = engine.check(asks, depths, conditions.guarded_cache, *path, steady=steady)
    assert not run.notes["stray_writes"], run.notes["stray_writes"]
    assert {len(round_.drafts) for round_ in run.rounds} == {1, 2, 3}


def test_its_drafts_are_accepted_on_the_fast_path(engine):
    run = engine.check([Ask(prompt(14), 20), Ask(prompt(19), 20)])
    assert run.acceptance > 0.2 and set(run.fallbacks) == {"prefill"}
