"""A drafter that does not fit its target is refused in one line, before weights load."""

import json
import runpy
from pathlib import Path

import pytest
import torch

from tests.config.checkpoints import (
    DFLASH,
    DFLASH2,
    DSPARK,
    EAGLE,
    EAGLE3,
    LFS_POINTER,
    LLAMA,
    TAPS,
    as_speculators,
    cached_repository,
    save,
    write,
)


def refusal(built, drafter):
    assert built.ours and str(drafter) in built.error and "\n" not in built.error, built
    return built.error


@pytest.mark.parametrize("pickle", [False, True])
@pytest.mark.parametrize(
    ("kind", "method"),
    [(EAGLE, "eagle"), (EAGLE3, "eagle3"), (DFLASH, "dflash"), (DSPARK, "dspark")],
)
def test_a_sound_drafter_is_recognised_and_accepted(build, llama, tmp_path, kind, method, pickle):
    built = build(llama, method="auto", model=save(tmp_path, kind, pickle=pickle))
    assert built.method == method, built.error


@pytest.mark.parametrize(
    ("kind", "config", "tensors", "message"),
    [
        (EAGLE, {"hidden_size": 256}, {}, "hidden size of 256, and the model's is 128"),
        (EAGLE3, {"target_hidden_size": 64}, {}, "hidden size of 64"),
        (DSPARK, {"hidden_size": 256}, {}, "hidden size of 256"),
        (EAGLE, {"vocab_size": 384}, {}, "vocabulary has 384 tokens, and the model's has 512"),
        (EAGLE, {"vocab_size": 510}, {"embed_tokens.weight": (510, 128)}, "vocabulary has 510"),
        (DFLASH, {"vocab_size": 640}, {}, "vocabulary has 640"),
        (EAGLE3, {TAPS: [1, 2, 17]}, {}, "layers [1, 2, 17]"),
        (EAGLE3, {TAPS: [1, 1, 2]}, {}, "must differ"),
        (DSPARK, {"target_layer_ids": [1, 8]}, {}, "the model's 8 layers"),
        (EAGLE3, {TAPS: [1, 2]}, {}, "fc.weight is [128, 384]"),
        (EAGLE3, {}, {"d2t": None}, "lack d2t"),
        (EAGLE3, {}, {"d2t": torch.full((64,), 500)}, "ids from 500 to 563"),
        (EAGLE3, {}, {"d2t": -torch.arange(64)}, "a different one"),
        (EAGLE3, {}, {"lm_head.weight": None}, "lack lm_head.weight"),
        (EAGLE, {}, {"layers.0.mlp.up_proj.weight": None}, "lack layers.0.mlp.up_proj.weight"),
        (DFLASH, {"num_hidden_layers": 2}, {}, "lack layers.1."),
        (EAGLE, {"intermediate_size": 64}, {}, "gate_proj.weight is [256, 128]"),
        (EAGLE, {}, {"layers.0.mlp.up_proj.bias": (256,)}, "no place for layers.0.mlp.up_proj.b"),
        (EAGLE3, {}, {"input_norm.weight": (384,)}, "no place for input_norm.weight"),
        (DFLASH, {}, {"fc.bias": (128,)}, "no place for fc.bias"),
        (DFLASH, {}, {"prefix_gru.weight": (8, 8)}, "no place for prefix_gru.weight"),
        (EAGLE, {}, {"lm_head.weight": (512, 128)}, "no place for lm_head.weight"),
        (EAGLE3, {}, {"embed_tokens.weight": (512, 64)}, "embed_tokens.weight is [512, 64]"),
        (EAGLE3, {}, dict.fromkeys(EAGLE3[1]), "has no tensors in model.safetensors"),
        (EAGLE3, {"draft_vocab_size": None}, {}, "lm_head.weight is [64, 128]"),
        (
            EAGLE3,
            {"draft_vocab_size": 512},
            {"lm_head.weight": None, "d2t": torch.tensor([1, -1] * 256)},
            "reorders the whole vocabulary",
        ),
        (DSPARK, {}, {"markov_head.markov_w1.weight": None}, "lack markov_head.markov_w1"),
        (DSPARK, {"markov_rank": 4}, {}, "markov_w1.weight is [512, 8]"),
        (DSPARK, {"mask_token_id": 512}, {}, "its mask token, 512, is none"),
        (DSPARK, {"mask_token_id": None}, {}, "lacks mask_token_id"),
        (DSPARK, {"markov_head_type": "rnn"}, {}, "a Markov head of the type 'rnn'"),
        (DFLASH, {"dflash_config": {"projector_type": "domino"}}, {}, "a Domino head"),
        (DFLASH, {"layer_types": ["sliding_attention"]}, {}, "no sliding_window"),
        (DFLASH, {"hidden_act": "gelu"}, {}, "hidden_act is 'gelu'"),
        (DFLASH2, {"dflash_config": DFLASH[0]["dflash_config"]}, {}, "lacks conv_kernel_size"),
        (DFLASH, {"dflash_config": [1]}, {}, "dflash_config should be a JSON object, not [1]"),
        (DSPARK, {"target_layer_ids": "1,4"}, {}, "target_layer_ids should be a valid list"),
        (EAGLE3, {"eagle_config": {TAPS: [1, None]}}, {}, f"eagle_config.{TAPS}.1 should be"),
        (EAGLE, {"architectures": "Llama"}, {}, "architectures should be a valid list"),
        (EAGLE, {"hidden_size": "wide"}, {}, "hidden_size"),
        (EAGLE, {"architectures": ["Qwen2ForCausalLM"]}, {}, "EagleQwen2ForCausalLM"),
    ],
)
def test_a_mismatch_is_named(build, llama, tmp_path, kind, config, tensors, message):
    drafter = save(tmp_path, kind, config, tensors)
    assert message in refusal(build(llama, method="auto", model=drafter), drafter)


def test_auto_leaves_off_what_a_speculator_cannot_run_with(build, llama, tmp_path):
    drafter = save(tmp_path, DFLASH2)
    built = build(llama, method="auto", model=drafter)
    assert (built.method, built.depths[-1:]) == ("dflash", [7]), built.error
    assert not built.facts["options"].lean_drafter
    built = build(llama, method="auto", model=drafter, lean_drafter=True)
    assert built.ours and "lean_drafter cannot run with DFlash2Speculator" in built.error


def test_a_drafter_of_another_method_is_refused(build, llama, tmp_path):
    drafter = save(tmp_path, EAGLE)
    built = build(llama, method="eagle3", model=drafter, num_speculative_tokens=2)
    assert "its files lack" in refusal(built, drafter)


@pytest.mark.parametrize(
    ("method", "pickle", "fault"),
    [
        ("auto", False, "git-lfs pointer"),
        ("eagle", True, "git-lfs pointer"),
        ("draft_model", False, "truncated"),
        ("auto", True, "truncated"),
        ("eagle", False, "other.safetensors is missing"),
    ],
)
def test_a_broken_file_is_named(build, llama, tmp_path, method, pickle, fault):
    drafter = save(tmp_path, EAGLE, pickle=pickle)
    file = drafter / ("pytorch_model.bin" if pickle else "model.safetensors")
    if "missing" in fault:
        index = {"weight_map": {"fc.weight": file.name, "x": "other.safetensors"}}
        (drafter / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        file.write_bytes(LFS_POINTER.encode() if "lfs" in fault else file.read_bytes()[:-100])
    built = build(llama, method=method, model=drafter, num_speculative_tokens=2)
    assert fault in refusal(built, drafter)


def test_a_drafter_is_not_served_as_a_whole_model(build, llama, tmp_path):
    """vLLM does that when no method is given, and the folder's name does not tell one."""
    drafter = save(tmp_path / "drafter", EAGLE)
    built = build(llama, model=drafter, num_speculative_tokens=2)
    assert 'no draft_model. Use "method": "auto"' in refusal(built, drafter)


def test_auto_recognises_a_drafter_in_a_subfolder_of_the_target(build, tmp_path):
    save(write(tmp_path, LLAMA) / "draft", DFLASH)
    built = build(tmp_path, method="auto", subfolder="draft")
    assert (built.method, built.depths[-1:]) == ("dflash", [7]), built.error


@pytest.mark.parametrize("named", [{"subfolder": "eagle3"}, {}])
def test_a_drafter_in_a_subfolder_of_the_target_is_checked(build, tmp_path, named):
    drafter = save(write(tmp_path, LLAMA) / "eagle3", EAGLE3, tensors={"d2t": None})
    built = build(tmp_path, method="eagle3", num_speculative_tokens=2, **named)
    assert "lack d2t" in refusal(built, drafter)


@pytest.mark.parametrize("method", ["auto", "draft_model"])
def test_a_folder_with_no_weights_is_refused(build, llama, tmp_path, method):
    drafter = write(tmp_path, EAGLE[0])
    built = build(llama, method=method, model=drafter, num_speculative_tokens=2)
    assert "has no weight files" in refusal(built, drafter)


@pytest.mark.parametrize("method", ["eagle", "auto"])
def test_dummy_weights_need_no_files(build, llama, tmp_path, method):
    drafter = save(tmp_path, EAGLE)
    (drafter / "model.safetensors").write_text(LFS_POINTER)
    settings = {"method": method, "model": drafter, "num_speculative_tokens": 2}
    assert build(llama, "--load-format=dummy", **settings).method == "eagle"


@pytest.mark.parametrize("text", ["[1]", "null", "{", ""])
@pytest.mark.parametrize("method", ["auto", "eagle"])
def test_a_config_that_is_no_json_object(build, llama, tmp_path, method, text):
    (save(tmp_path, EAGLE) / "config.json").write_text(text)
    built = build(llama, method=method, model=tmp_path, num_speculative_tokens=2)
    assert "config" in refusal(built, tmp_path)


def test_auto_takes_gemma_4s_drafter(build, llama, tmp_path):
    config = {"architectures": ["Gemma4AssistantForCausalLM"], "model_type": "gemma4_assistant"}
    text = {"model_type": "gemma4_text", "vocab_size": 512, "num_hidden_layers": 2}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    drafter = write(tmp_path, config | {"text_config": text, "backbone_hidden_size": 128})
    built = build(llama, "--load-format=dummy", method="auto", model=drafter)
    assert built.method == "mtp" and not built.facts["options"].lookup, built.error


def test_two_tapped_layers_size_fc(build, llama, tmp_path):
    drafter = as_speculators(
        save(tmp_path, EAGLE3, {}, {"fc.weight": (128, 256)}), **{TAPS: [1, 3]}
    )
    assert build(llama, method="auto", model=drafter).facts["drafter"]["num_aux_hidden_states"] == 2


@pytest.fixture
def serve_speculators(build, tmp_path):
    """The format names its target by a Hub name, so the target goes into a cache of our own."""
    write(cached_repository(tmp_path / "hub", "a/b"), LLAMA)
    drafter = as_speculators(save(tmp_path / "drafter", EAGLE3))
    cache = {"HF_HUB_CACHE": str(tmp_path / "hub")}
    return lambda *flags, **keys: build(drafter, *flags, env=cache, **keys)


@pytest.mark.parametrize(
    ("flags", "speculation", "depths"),
    [
        ([], {}, [3]),
        (["--spec-tokens=2"], {}, [2]),
        ([], {"method": "none"}, [0]),
        ([], {"method": "auto"}, [0, 1, 2, 3, 5, 7]),
        ([], {"method": "auto", "num_speculative_tokens": 2}, [0, 1, 2]),
    ],
)
def test_a_speculators_checkpoint_obeys_the_user(serve_speculators, flags, speculation, depths):
    built = serve_speculators(*flags, **speculation)
    assert built.depths == depths, built.error
    assert "a--b" in built.facts["model"] or built.facts["model"] == "a/b"


def test_a_speculators_checkpoint_refuses_another_method(serve_speculators):
    assert "for 'eagle3', not 'ngram'" in serve_speculators(method="ngram").error


def test_distillation_refuses_a_model_that_it_cannot_serve(llama, tmp_path):
    script = runpy.run_path(Path(__file__).parents[2] / "examples" / "distil_eagle.py")
    script["check_target"](str(llama))
    with pytest.raises(SystemExit, match="is a qwen3 model.*speculators"):
        script["check_target"](str(write(tmp_path, LLAMA | {"model_type": "qwen3"})))
