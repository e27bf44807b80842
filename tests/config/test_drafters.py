"""A drafter that does not fit its target is refused in one line, before weights load."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.config.checkpoints import (
    EAGLE,
    LAYER,
    LFS_POINTER,
    LLAMA,
    ONE_LAYER,
    cached_repository,
    write,
)

EAGLE3 = (
    ONE_LAYER | {"draft_vocab_size": 64},
    {f"midlayer.{name}": shape for name, shape in LAYER.items()}
    | {f"midlayer.self_attn.{name}_proj.weight": (128, 256) for name in "qkv"}
    | {f"{n}.weight": (128,) for n in ("midlayer.hidden_norm", "midlayer.input_layernorm", "norm")}
    | {"fc.weight": (128, 384), "lm_head.weight": (64, 128), "d2t": torch.arange(64)},
)
BLOCK = {"model_type": "qwen3", "num_target_layers": 8, "block_size": 8}
DFLASH = (
    ONE_LAYER
    | BLOCK
    | {"architectures": ["DFlashDraftModel"]}
    | {"dflash_config": {"mask_token_id": 5, "target_layer_ids": [1, 4]}},
    EAGLE[1]
    | {f"layers.0.self_attn.{name}_norm.weight": (64,) for name in "qk"}
    | {f"{n}.weight": (128,) for n in ("hidden_norm", "layers.0.input_layernorm", "norm")},
)
DSPARK = (
    ONE_LAYER
    | BLOCK
    | {"architectures": ["Qwen3DSparkModel"], "mask_token_id": 5, "target_layer_ids": [1, 4]}
    | {"markov_rank": 8, "markov_head_type": "vanilla"},
    DFLASH[1] | {"confidence_head.proj.bias": (1,)},
)
SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4}
DFLASH2 = DFLASH[0] | {
    "architectures": ["DFlash2DraftModel"],
    "dflash_config": DFLASH[0]["dflash_config"] | SELECTOR,
}
TAPS = "eagle_aux_hidden_state_layer_ids"


def save(folder, kind, config=(), tensors=(), pickle=False):
    write(folder, kind[0] | dict(config))
    weights = {
        name: torch.zeros(shape) if isinstance(shape, tuple) else shape
        for name, shape in (kind[1] | dict(tensors)).items()
        if shape is not None
    }
    if pickle:
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        save_file(weights, folder / "model.safetensors")
    return folder


def as_speculators(folder, verifier="a/b", **keys):
    layer = json.loads((folder / "config.json").read_text())
    proposals = {"proposal_methods": [{"speculative_tokens": 3}]}
    config = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "draft_vocab_size": layer["draft_vocab_size"],
        "transformer_layer_config": layer,
        "speculators_config": proposals | {"verifier": {"name_or_path": verifier}},
    }
    return write(folder, config | keys)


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
        (EAGLE, {"architectures": ["Qwen2ForCausalLM"]}, {}, "EagleQwen2ForCausalLM"),
    ],
)
def test_a_mismatch_is_named(build, llama, tmp_path, kind, config, tensors, message):
    drafter = save(tmp_path, kind, config, tensors)
    assert message in refusal(build(llama, method="auto", model=drafter), drafter)


def test_auto_leaves_off_what_a_speculator_cannot_run_with(build, llama, tmp_path):
    drafter = write(tmp_path, DFLASH2)
    built = build(llama, "--load-format=dummy", method="auto", model=drafter)
    assert (built.method, built.depths[-1:]) == ("dflash", [7]), built.error
    assert not built.facts["options"].lean_drafter
    built = build(llama, "--load-format=dummy", method="auto", model=drafter, lean_drafter=True)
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


def test_biases_go_where_the_files_have_them(build, llama, tmp_path):
    biases = {f"layers.0.self_attn.{name}_proj.bias": (128,) for name in "qkv"}
    drafter = save(tmp_path, EAGLE, {"bias": True}, biases | {"fc.bias": (128,)})
    config = build(llama, method="auto", model=drafter).facts["drafter"]
    assert (config["bias"], config["qkv_bias"]) == (False, True)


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
