"""What `auto`, `none` and the flags around them come to."""

from pathlib import Path

import pytest

from tests.config.checkpoints import EAGLE, LLAMA, QWEN_9B, QWEN_9B_TENSORS, write
from vllm_accel.config.drafter_kinds import drafter_method

TORCHRUN = ("--distributed-executor-backend=external_launcher", "-tp=2")
RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}


@pytest.fixture(scope="module")
def eagle(tmp_path_factory):
    return write(tmp_path_factory.mktemp("drafter"), *EAGLE)


@pytest.mark.parametrize(
    ("weights", "config", "method"),
    [
        (["fc.weight"], {}, "eagle"),
        ([], {"num_hidden_layers": 1}, "eagle"),
        (["fc.weight", "midlayer.hidden_norm.weight"], {}, "eagle3"),
        (["fc.weight"], {"draft_vocab_size": 8}, "eagle3"),
        (["fc.weight"], {"speculators_model_type": "eagle3"}, "eagle3"),
        (["mtp.fc.weight"], {}, "mtp"),
        (["hidden_norm.weight"], {"dflash_config": {}}, "dflash"),
        ([], {"speculators_model_type": "dflash", "draft_vocab_size": 8}, "dflash"),
        ([], {"speculators_model_type": "dspark", "draft_vocab_size": 8}, "dspark"),
        ([], {"model_type": "gemma4_assistant"}, "mtp"),
        (["lm_head.weight"], {"num_hidden_layers": 1}, None),
    ],
)
def test_a_drafter_is_recognised_by_its_contents(weights, config, method):
    assert drafter_method(config, weights) == method


def test_a_given_depth_is_the_ceiling(build, llama, eagle):
    built = build(llama, method="auto", model=eagle, **{"num-speculative-tokens": 4})
    assert (built.method, built.depths) == ("eagle", [0, 1, 2, 3, 4])
    assert built.facts["options"].lean_drafter and built.facts["options"].lookup


def test_a_built_in_method_keeps_its_depth(build, llama, eagle):
    built = build(llama, method="eagle", model=eagle, num_speculative_tokens=3, lookup=True)
    options = built.facts["options"]
    assert (built.depths, options.lookup, options.lean_drafter) == ([3], True, True)
    assert built.facts["matching"], "a seeded reply would follow the batch's width"


@pytest.mark.parametrize(
    ("flags", "settings", "said"),
    [
        ([], {"draft_sample_method": "probabilistic"}, "this way of accepting drafts"),
        ([], {"rejection_sample_method": "block"}, "this way of accepting drafts"),
        ([], {"enforce_eager": True}, "no full graphs for the drafter"),
        ([], {"draft_lm_head_quantization": "fp8"}, "draft_lm_head_quantization"),
        (["--enforce-eager"], {}, "no full decode graphs for the target"),
        (["--kv-cache-memory-bytes=1G"], {}, "a KV cache of a given size"),
        (["--enable-sleep-mode"], {}, "sleep mode"),
        ([], {"lean_drafter": False}, None),
    ],
)
def test_where_a_fixed_method_keeps_the_plain_drafter(build, llama, eagle, flags, settings, said):
    built = build(llama, *flags, method="eagle", model=eagle, num_speculative_tokens=3, **settings)
    assert built.error is None, built.error
    assert built.facts["options"].lean_drafter is False and not built.facts["matching"]
    assert said is None or f"not used by default with {said}." in built.log


def test_the_lean_drafter_can_be_asked_for_where_it_is_no_default(build, llama, eagle):
    settings = {"method": "eagle", "model": eagle, "num_speculative_tokens": 3}
    built = build(llama, "--enable-sleep-mode", lean_drafter=True, **settings)
    assert built.facts["options"].lean_drafter


@pytest.mark.parametrize("depth", [2, "2", 2.0])
def test_a_depth_alone_is_the_ceiling_of_the_bundled_drafter(build, qwen, depth):
    built = build(qwen, num_speculative_tokens=depth)
    assert (built.method, built.depths) == ("mtp", [0, 1, 2])


@pytest.mark.parametrize("form", [["--config={}"], ["--config", "{}"]])
def test_a_configuration_file_is_read(build, llama, eagle, tmp_path, form):
    file = tmp_path / "serve.yaml"
    file.write_text(f"max-num-seqs: 3\nspeculative-config:\n  method: auto\n  model: {eagle}\n")
    built = build(llama, *(part.format(file) for part in form))
    assert (built.method, built.facts["max_num_seqs"]) == ("eagle", 3)


@pytest.mark.parametrize(
    ("flags", "depths"), [(["-dp=2"], [0, 1, 2]), (["-dp=2", "-pp=2"], [2])], ids=["vote", "stages"]
)
def test_data_parallel_ranks_of_an_moe_model_choose_if_they_can_vote(
    build, eagle, tmp_path, flags, depths
):
    moe = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    target = write(tmp_path, LLAMA | moe)
    built = build(target, *flags, method="auto", model=eagle, num_speculative_tokens="2")
    assert built.depths == depths, built.error
    assert ("fixed at 2" in built.log) == (len(depths) == 1)


def test_under_torchrun_only_tensor_parallel_ranks_choose(build, llama, eagle):
    built = build(llama, *TORCHRUN, env=RANK, method="auto", model=eagle)
    assert built.depths == [0, 1, 2, 3, 5, 7], built.error
    built = build(llama, *TORCHRUN, "-dp=2", env=RANK, method="auto", model=eagle)
    assert built.depths == [3] and "external launcher" in built.log, built.error


def test_a_mamba2_hybrid_gets_one_depth(build, tmp_path):
    nemotron = {"architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h"}
    nemotron |= {"hybrid_override_pattern": "M*M-M*M-", "num_nextn_predict_layers": 1}
    built = build(
        write(tmp_path, LLAMA | nemotron | {"mtp_hybrid_override_pattern": "*E"}), method="auto"
    )
    assert (built.method, built.depths) == ("mtp", [3]), built.error
    assert built.facts["matching"], "a seeded reply would differ from that of no drafter"


@pytest.mark.parametrize(
    ("flags", "ceiling"),
    [
        (["--max-model-len=4", "--max-num-seqs=2"], 2),
        (["--max-num-batched-tokens=8", "--max-num-seqs=2"], 6),
    ],
)
def test_the_ceiling_fits_the_token_budget(build, llama, eagle, flags, ceiling):
    built = build(llama, *flags, method="auto", model=eagle)
    assert built.depths[-1] == ceiling and f"the ceiling is {ceiling}" in built.log


@pytest.mark.parametrize(
    ("given", "kept"), [([], ["draft.*"]), (["lm_head.*"], ["lm_head.*", "draft.*"])]
)
def test_the_drafter_is_kept_in_sleep(build, qwen, given, kept):
    named = ["--sleep-preserve-parameter-names", *given] if given else []
    built = build(qwen, "--enable-sleep-mode", "--max-num-seqs=64", *named)
    assert built.facts.get("kept_in_sleep") == kept, built.error


@pytest.mark.parametrize(
    ("flags", "speculation", "message"),
    [
        ([], {"lookup": "maybe"}, "lookup in --speculative-config must be true or false"),
        ([], {"enable_adaptive_verification": True}, "Remove enable_adaptive"),
        (["--scheduler-cls=my.Scheduler"], {}, "Remove --scheduler-cls"),
        (["--spec-method=eagle"], {}, "Drop one"),
        (["--additional-config=foo"], {}, "--additional-config takes a JSON object"),
        (['--additional-config={"vllm_accel": {"x": 1}}'], {}, "has no key 'x'"),
        (['--additional-config={"fused_target": false}'], {}, 'under "vllm_accel"'),
        (['--additional-config={"lookup": false}'], {}, "Move lookup from --additional-config"),
        ([], {"model": ["a", "b"]}, "must be a folder or a Hub name"),
        ([], {"method": False}, 'use --speculative-config \'{"method": "none"}'),
        ([], {"method": "mtp", "model": None}, "(LlamaForCausalLM) bundles no MTP drafter"),
        (
            ["--max-num-batched-tokens=8", "--max-num-seqs=2"],
            {"method": "eagle", "num_speculative_tokens": 7},
            "needs steps of 9 tokens",
        ),
    ],
)
def test_bad_settings_get_one_line(build, llama, eagle, flags, speculation, message):
    built = build(llama, *flags, **{"method": "auto", "model": eagle} | speculation)
    assert built.ours and message in built.error and "\n" not in built.error, built.error


def test_a_plain_model_is_not_taken_for_a_drafter(build, llama):
    assert "found no DFlash" in build(llama, method="auto", model=llama).error


def test_a_fine_tune_without_its_mtp_tensors_is_refused(build, tmp_path):
    target = write(tmp_path, QWEN_9B, {"model.weight": QWEN_9B_TENSORS["model.weight"]})
    assert "has no MTP tensors" in build(target, method="mtp", num_speculative_tokens=1).error


def test_vllm_ascends_keys_may_have_hyphens(build, llama):
    built = build(llama, '--additional-config={"torchair-graph-config": {}}')
    assert "torchair-graph-config" in built.log and "cudagraph_mode" in built.log


def test_our_section_may_have_a_hyphen_like_the_package(build, llama):
    built = build(llama, '--additional-config={"vllm-accel": {"fused-target": false}}')
    assert not built.facts["options"].fused_target and "no effect" not in built.log


def test_the_example_drafter_fits_its_model(build, tmp_path):
    smollm2 = {"hidden_size": 576, "vocab_size": 49152, "num_attention_heads": 9}
    target = write(tmp_path, LLAMA | smollm2 | {"num_key_value_heads": 3})
    example = Path(__file__).parents[2] / "examples" / "smollm2-eagle"
    assert build(target, method="auto", model=example).method == "eagle"


@pytest.mark.parametrize(
    ("drafter", "ceiling"),
    [
        ({"architectures": ["DFlashDraftModel"], "block_size": 16}, 15),
        ({"architectures": ["DFlashDraftModel"], "block_size": 4}, 3),
        ({"architectures": ["Qwen3DSparkModel"], "block_size": 4, "markov_rank": 8}, 4),
    ],
)
def test_a_block_drafters_ceiling_is_its_block(build, llama, tmp_path, drafter, ceiling):
    taps = {"model_type": "qwen3", "dflash_config": {"mask_token_id": 1, "target_layer_ids": [0]}}
    folder = write(tmp_path, LLAMA | taps | drafter)
    built = build(llama, "--load-format=dummy", method="auto", model=folder)
    assert built.depths[-1:] == [ceiling], built.error
