"""What `doctor` says of each gain, on a GPU of compute capability 8.9."""

import json
import shlex

import pytest

from tests.config import posed_gpu
from tests.config.checkpoints import DFLASH2, EAGLE, LLAMA, save, write

LATENT = LLAMA | {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}


@pytest.fixture
def examine(posed, llama, tmp_path):
    def examine(*flags, target=llama, drafter=None, capability=posed_gpu.ADA, **speculation):
        if drafter is not None:
            speculation["model"] = str(save(tmp_path / "drafter", drafter))
        line = [str(target), "--skip-tokenizer-init", *flags]
        if speculation:
            line += ["--speculative-config", json.dumps(speculation)]
        return posed.submit(posed_gpu.examine, line, capability).result()

    return examine


def states(report):
    return [verdict.state for verdict in report.gains]


def test_auto_has_every_gain(examine):
    report = examine(method="auto", drafter=EAGLE)
    assert states(report) == ["on", "start-up", "start-up", "on", "on", "on"], report.gains
    assert report.suggestion is None
    assert json.loads(report.as_json())["gains"][0]["name"] == "fast path"


def test_the_suggested_flag_adds_what_it_says(examine):
    fixed = examine(method="eagle", num_speculative_tokens=3, drafter=EAGLE)
    assert {"draft trees", "automatic depth"} <= set(fixed.suggestion.adds)
    assert fixed.suggestion.flag in fixed.as_text()
    pasted = examine(*shlex.split(fixed.suggestion.flag))
    assert pasted.plan.method == "eagle" and "off" not in states(pasted)


@pytest.mark.parametrize(
    ("speculation", "suggested"),
    [
        ({}, {"method": "auto"}),
        (
            {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4},
            {"method": "auto"},
        ),
        ({"method": "none"}, None),
    ],
)
def test_what_is_suggested_with_no_drafter(examine, speculation, suggested):
    suggestion = examine(**speculation).suggestion
    assert (suggestion and json.loads(shlex.split(suggestion.flag)[1])) == suggested


@pytest.mark.parametrize(
    ("flags", "speculation"),
    [
        (["--attention-backend=FLASHINFER"], {}),
        (["--kv-cache-dtype=fp8"], {}),  # vLLM then chooses FlashInfer on this card
        ([], {"attention_backend": "FLASHINFER"}),
    ],
)
def test_flashinfer_rules_out_the_fast_path_and_trees(examine, flags, speculation):
    fast_path, _, trees, *_ = examine(*flags, method="auto", drafter=EAGLE, **speculation).gains
    assert fast_path.state == trees.state == "off", fast_path
    assert "FLASHINFER" in fast_path.reason and "--attention-backend" in fast_path.cure


@pytest.mark.parametrize(
    ("flags", "state"),
    [([], "start-up"), (["--attention-config.use_trtllm_attention=false"], "off")],
)
def test_from_hopper_on_flashinfer_keeps_them_if_it_has_its_kernels(examine, flags, state):
    report = examine("--attention-backend=FLASHINFER", *flags, capability=(9, 0), method="auto")
    assert states(report)[:3] == [state, "start-up", state], report.gains


def test_latent_attention_on_triton_keeps_the_fast_path(examine, tmp_path):
    assert examine(target=write(tmp_path, LATENT)).gains[0].state == "on"


def test_a_feature_is_named_with_its_cure(examine):
    fast_path, fused_pass, trees, *_ = examine("--enable-lora", method="auto").gains
    assert fast_path.state == "on"
    assert "LoRA" in str(trees) and "--enable-lora" in trees.cure


def test_a_drafter_with_a_speculator_of_its_own(examine):
    lean_drafter = examine(method="auto", drafter=DFLASH2).gains[3]
    assert lean_drafter.state == "off" and "EAGLE" in lean_drafter.cure


@pytest.mark.parametrize(
    ("flags", "given"),
    [
        (["--max-num-batched-tokens=1024", "--max-num-seqs=1024"], False),
        (["--cudagraph-capture-sizes=8"], True),
    ],
)
def test_only_sizes_that_were_given_are_to_be_left_out(examine, flags, given):
    report = examine(*flags, method="eagle", num_speculative_tokens=7, drafter=EAGLE)
    (message,) = [check.message for check in report.checks if "no full graph" in check.message]
    assert ("Leave the capture sizes out" in message) == given


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "- a\n"])
def test_a_config_file_with_no_settings(examine, tmp_path, text):
    (tmp_path / "serve.yaml").write_text(text)
    (check,) = examine("--config", str(tmp_path / "serve.yaml")).checks
    assert check.status == "error" and "serve.yaml holds no settings" in check.message
