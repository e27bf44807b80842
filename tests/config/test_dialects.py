"""A drafter as each trainer writes it passes our checks, and fills the model that vLLM builds."""

import json

import pytest
import torch

from tests.config.checkpoints import (
    DFLASH,
    DFLASH2,
    DSPARK,
    EAGLE,
    EAGLE3,
    TAPS,
    as_speculators,
    save,
)
from tests.config.loading import load_drafter

QK_NORMS = {f"midlayer.self_attn.{name}_norm.weight": (64,) for name in "qk"}
WHOLE_VOCABULARY = {"lm_head.weight": (512, 128), "d2t": torch.zeros(512, dtype=torch.long)}
NESTED_DSPARK = {
    "architectures": ["DSparkDraftModel"],
    "target_hidden_size": None,
    "dflash_config": {
        "markov_rank": 8,
        "mask_token_id": 5,
        "target_layer_ids": [1, 4],
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}
CONFIDENCE = {"confidence_head.proj.weight": (1, 136), "confidence_head.proj.bias": (1,)}
HEADLESS = DSPARK[0] | {"markov_rank": 0}, DFLASH[1]
SPREAD = {"dflash_config": {"mask_token_id": 5}}
BIASES = {f"layers.0.self_attn.{name}_proj.bias": (128,) for name in "qkv"} | {"fc.bias": (128,)}


@pytest.fixture
def load(posed, llama):
    def load(drafter, **settings):
        speculation = json.dumps({"method": "auto", "model": str(drafter)} | settings)
        flags = [f"--model={llama}", "--skip-tokenizer-init", "--speculative-config", speculation]
        loaded = posed.submit(load_drafter, flags).result()
        assert not loaded.empty
        return loaded

    return load


@pytest.mark.parametrize(
    ("kind", "config", "tensors", "method", "taps"),
    [
        (EAGLE, {}, {}, "eagle", None),
        (EAGLE, {"bias": True}, BIASES, "eagle", None),
        (EAGLE3, {TAPS: [1, 4, 7]}, {}, "eagle3", (1, 4, 7)),
        pytest.param(
            EAGLE3, {"eagle_config": {TAPS: [0, 3, 6]}}, {}, "eagle3", (1, 4, 7), id="SpecForge"
        ),
        pytest.param(
            EAGLE3,
            {"draft_vocab_size": 512, "target_hidden_size": None, "fc_norm": True},
            WHOLE_VOCABULARY | {f"fc_norm.{tap}.weight": (128,) for tap in range(3)},
            "eagle3",
            None,
            id="SpecForge, whole vocabulary",
        ),
        pytest.param(
            EAGLE3,
            {"aux_hidden_states_layer_ids": [0, 3, 6]},
            {},
            "eagle3",
            (1, 4, 7),
            id="AngelSlim",
        ),
        pytest.param(
            EAGLE3,
            {
                "architectures": ["Qwen3Eagle3Model"],
                "model_type": "qwen3",
                "target_layer_ids": [0, 1, 3, 5, 6],
            },
            QK_NORMS | {"fc.weight": (128, 640)},
            "eagle3",
            (1, 2, 4, 6, 7),
            id="DeepSpec",
        ),
        pytest.param(
            DFLASH,
            {"architectures": ["QwenDFlashDraftModel"]},
            {},
            "dflash",
            (2, 5),
            id="AngelSlim DFlash",
        ),
        pytest.param(DFLASH, SPREAD, {"fc.weight": (128, 128)}, "dflash", (5,), id="no taps"),
        pytest.param(
            (DFLASH[0], DSPARK[1]), NESTED_DSPARK, CONFIDENCE, "dspark", (2, 5), id="nested DSpark"
        ),
        (DSPARK, {}, {}, "dspark", (2, 5)),
        (DFLASH2, {}, {}, "dflash", (2, 5)),
    ],
)
def test_a_dialect_fills_vllms_model(load, tmp_path, kind, config, tensors, method, taps):
    loaded = load(save(tmp_path, kind, config, tensors))
    assert (loaded.method, loaded.taps) == (method, taps)


@pytest.mark.parametrize(
    ("asked", "method"), [("auto", "dflash"), ("dflash", "dflash"), ("dspark", "dspark")]
)
def test_a_markov_head_of_rank_zero(load, tmp_path, asked, method):
    depth = {} if asked == "auto" else {"num_speculative_tokens": 8}
    drafter = save(tmp_path, HEADLESS, tensors={"confidence_head.proj.bias": (1,)})
    loaded = load(drafter, method=asked, **depth)
    assert (loaded.method, loaded.depth, loaded.from_anchor) == (method, 8, True)


@pytest.mark.parametrize("algorithm", ["dflash", "dspark"])
@pytest.mark.parametrize(("non_causal", "causal"), [(False, [False, True]), (True, [False, False])])
def test_only_a_windowed_layer_of_speculators_is_causal(
    load, tmp_path, algorithm, non_causal, causal
):
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
    second = {n.replace(".0.", ".1."): shape for n, shape in DFLASH[1].items()}
    kind = DSPARK if algorithm == "dspark" else DFLASH
    drafter = as_speculators(
        save(tmp_path, kind, layers | {"sliding_window": 64, "draft_vocab_size": 512}, second),
        architectures=["Speculator"],
        speculators_model_type=algorithm,
        aux_hidden_state_layer_ids=[2, 5],
        mask_token_id=5,
        sliding_window_non_causal=non_causal,
        **({"markov_rank": 8} if algorithm == "dspark" else {}),
    )
    assert load(drafter).causal == causal


@pytest.mark.parametrize("library", ["SpecForge", "speculators"])
def test_p_eagle_drafts_one_token(load, tmp_path, library):
    config = {"architectures": ["PEagleDraftModel"]}
    drafter = save(tmp_path, EAGLE3, config, {"mask_hidden": (1, 1, 384)})
    if library == "speculators":
        as_speculators(drafter, speculators_model_type="peagle")
    loaded = load(drafter)
    assert (loaded.method, loaded.depth) == ("eagle3", 1)


@pytest.mark.parametrize(
    ("kind", "config", "guessed"),
    [(EAGLE3, {}, True), (EAGLE3, {"eagle_config": {TAPS: [0, 3, 6]}}, False), (EAGLE, {}, False)],
)
def test_a_guess_at_the_tapped_layers_is_said(build, llama, tmp_path, kind, config, guessed):
    built = build(llama, method="auto", model=save(tmp_path, kind, config))
    assert built.method and ("are a guess" in built.log) == guessed, built
