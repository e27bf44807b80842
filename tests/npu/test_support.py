"""docs/support.md says what start-up does."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch_npu
from vllm.config import StructuredOutputsConfig

from tests.npu.configs import (
    block,
    compressed,
    connector,
    deepseek,
    eagle,
    glm_5,
    llama,
    make_config,
    model,
    modelslim,
    qwen3_5,
    qwen3_moe,
)
from vllm_accel.backends.npu.refusals import REFUSALS
from vllm_accel.config.gains import FEATURES, Gain

MTP = eagle(method="mtp", model=None)
VISION = model("qwen3_5", "Qwen3_5ForConditionalGeneration") | {"max_model_len": 512}
MIMO = model("qwen2", "MiMoForCausalLM", num_nextn_predict_layers=1)
QWEN2, QWEN3 = model("qwen2", "Qwen2ForCausalLM"), model("qwen3", "Qwen3ForCausalLM")
# For each feature that the NPU does not refuse, engine arguments that ask for it.
ACCEPTED = {
    "Llama, Qwen2, Qwen3, MiMo, Qwen3-MoE, and Qwen3.5 dense, MoE or with images": [
        llama(),
        QWEN2,
        QWEN3,
        MIMO,
        qwen3_moe(),
        qwen3_5(mtp_num_hidden_layers=1) | MTP,
        model("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", head_dim=256, mtp_num_hidden_layers=1)
        | MTP,
        VISION | {"limit_mm_per_prompt": {"video": 0}},
    ],
    "DeepSeek-V3 with MTP": [
        deepseek(num_nextn_predict_layers=1) | MTP,
        deepseek(num_attention_heads=128, num_key_value_heads=128),
    ],
    "DeepSeek-V2, R1 and V3.2, Kimi-K2, GLM-5 and GLM-4.7-Flash": [
        model("deepseek_v32", "DeepseekV32ForCausalLM", num_key_value_heads=2),
        glm_5(num_nextn_predict_layers=1) | MTP,
    ],
    "Mistral, Mixtral, GLM-4, GLM-4.x MoE, Gemma 3 text, MiniMax-M2, Qwen3-Next": [
        model("glm4_moe", "Glm4MoeForCausalLM", num_nextn_predict_layers=1) | MTP,
        model("qwen3_next", "Qwen3NextForCausalLM"),
    ],
    "Qwen2.5-VL, Qwen3-VL and Qwen3-VL-MoE; embedding and reranking with causal models": [
        model("qwen3_vl", "Qwen3VLForConditionalGeneration") | {"max_model_len": 512},
        QWEN3 | {"runner": "pooling"},
    ],
    "Video, and other families, for which an NPU warns": [
        VISION | {"limit_mm_per_prompt": {"image": 0}},
        model("phi3", "Phi3ForCausalLM", pad_token_id=0),
    ],
    "Head sizes 64, 128 and 256": [llama(head_dim=size) for size in (64, 128, 256)],
    "bf16, fp16, and W8A8 as compressed-tensors": [
        {"dtype": "bfloat16"},
        {"dtype": "float16"},
        compressed(),
        qwen3_moe(quantization_config=compressed()["model"]["quantization_config"]),
    ],
    "ModelSlim": [modelslim(kind) for kind in ("W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W4A8_DYNAMIC")],
    "LoRA, sliding windows, chunked prefill, prefix caching, full and piecewise graphs": [
        {"enable_lora": True, "max_loras": 4},
        model(
            "qwen2",
            "Qwen2ForCausalLM",
            use_sliding_window=True,
            sliding_window=8,
            max_window_layers=2,
        ),
        {"enable_chunked_prefill": True, "enable_prefix_caching": True},
        {"compilation_config": {"cudagraph_mode": "FULL_AND_PIECEWISE"}},
        {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}},
        {"compilation_config": {"cudagraph_mode": "PIECEWISE"}},
    ],
    "Sampling settings, logprobs and structured output": [
        {
            "max_logprobs": -1,
            "structured_outputs_config": StructuredOutputsConfig(backend="xgrammar"),
        }
    ],
    "EAGLE, EAGLE-3, MTP, DFlash, DSpark, `auto`, the lean drafter, lookup and trees": [
        eagle(),
        eagle(method="eagle3"),
        MIMO | MTP,
        block("dflash", "DFlashDraftModel"),
        block("dspark", "Qwen3DSparkModel"),
        MIMO | eagle(method="auto", model=None, lean_drafter=True, lookup=True),
        eagle(method="lookup", model=None, lookup_scope="server"),
        MIMO | eagle(method="mtp", model=None, tree_nodes=15),
        eagle(method="lookup", model=None, tree_nodes=15),
    ],
    "The table of successors": [
        eagle(method="auto", model=None),
        eagle(method="lookup", model=None, successors=True),
    ],
    "P-EAGLE, as EAGLE-3 with one draft": [eagle(method="eagle3", num_speculative_tokens=1)],
    "`draft_model`, `ngram` and `suffix`": [
        eagle(method="draft_model"),
        eagle(method="suffix", model=None),
    ],
    "Tensor, data and expert parallelism; Ray; data parallelism over several hosts": [
        {"tensor_parallel_size": 2},
        {"data_parallel_size": 2},
        qwen3_moe() | {"data_parallel_size": 2},
        qwen3_moe() | {"data_parallel_size": 2, "enable_expert_parallel": True},
        {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"},
        qwen3_moe() | {"data_parallel_size": 4, "data_parallel_size_local": 2},
    ],
    "KV offloading": [{"kv_offloading_size": 1}],
    "`MooncakeConnector`": [
        connector(),
    ],
    "Tensor parallelism over several hosts; the `torch` profiler": [
        {"tensor_parallel_size": 2, "nnodes": 2, "distributed_executor_backend": "mp"},
        {"profiler_config": {"profiler": "torch", "torch_profiler_dir": "."}},
    ],
}
# For each row of "By setting", the features of `config/gains.py` that each of its settings has.
SETTINGS = {
    "Tensor parallelism, offloaded weights, `VLLM_BATCH_INVARIANT`": [
        ["several devices"],
        ["offloaded weights"],
        ["VLLM_BATCH_INVARIANT"],
    ],
    "LoRA, or data parallelism of an MoE model": [["LoRA"], ["data parallelism"]],
    "A KV connector, your own logits processor, sampled drafts": [
        ["a KV connector"],
        ["custom logits processors"],
        ["this way of accepting drafts"],
    ],
    "ReplaySSM for Mamba2, watermarking, vLLM's own speculators such as `ngram`": [
        ["ReplaySSM for layers other than Gated DeltaNet"],
        ["watermarking"],
        ["a speculator that is not ours"],
    ],
    "Pipeline parallelism, LoRA with data-parallel experts, no full graphs": [
        ["pipeline parallelism", "several devices"],
        ["LoRA with data parallelism", "LoRA"],
        ["no full decode graphs for the target"],
    ],
}


class Row(NamedTuple):
    feature: str
    cuda: str
    npu: str


@pytest.fixture(scope="module")
def page():
    text = (Path(__file__).parents[2] / "docs/support.md").read_text(encoding="utf-8")
    return re.sub(r"\[(.*?)\]\(.*?\)", r"\1", text)


def table(page, first_heading):
    _, _, *lines = page[page.index(f"| {first_heading} |") :].partition("\n\n")[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


@pytest.fixture(scope="module")
def rows(page):
    return [Row(*cells) for cells in table(page, "Feature")]


def test_the_gains_by_setting_are_those_that_the_worker_and_doctor_read(page):
    rules_out = {feature.name: feature.rules_out for feature in FEATURES}
    columns = (Gain.FAST_PATH, Gain.FUSED_PASS, Gain.TREES)
    for setting, *cells in table(page, "Setting"):
        for names in SETTINGS[setting]:
            lost = [any(gain in rules_out[name] for name in names) for gain in columns]
            assert cells == ["No" if is_lost else "Yes" for is_lost in lost], names


def test_each_cell_has_one_of_three_words(rows):
    assert {cell for row in rows for cell in (row.cuda, row.npu)} <= {"ran", "untested", "refused"}


def test_the_names_in_bold_are_the_refusals(page):
    """test_refusals.py reaches each of them from a command line."""
    _, section = page.split("## What an NPU refuses")
    assert set(re.findall(r"\*\*(.*?)\*\*", section)) == {refusal.name for refusal in REFUSALS}


def test_the_rows_that_are_not_refused_are_tried_below(rows):
    assert [row.feature for row in rows if row.npu != "refused"] == list(ACCEPTED)


@pytest.mark.parametrize("feature", ACCEPTED)
def test_start_up_accepts(feature, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(torch_npu.npu, "device_count", lambda: 2)
    for arguments in ACCEPTED[feature]:
        config = make_config(tmp_path_factory.mktemp("model"), **arguments)
        assert config.device_config.device_type == "npu"
        assert config.compilation_config.cudagraph_mode
