"""The matrix in docs/support.md says what start-up does."""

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

MTP = eagle(method="mtp", model=None)
VISION = model("qwen3_5", "Qwen3_5ForConditionalGeneration") | {"max_model_len": 512}
MIMO = model("qwen2", "MiMoForCausalLM", num_nextn_predict_layers=1)
QWEN2, QWEN3 = model("qwen2", "Qwen2ForCausalLM"), model("qwen3", "Qwen3ForCausalLM")
# For each feature that the NPU does not refuse, engine arguments that ask for it.
ACCEPTED = {
    "Llama, Qwen2, Qwen3, MiMo": [llama(), QWEN2, QWEN3, MIMO],
    "Qwen3-MoE": [qwen3_moe()],
    "Qwen3.5": [qwen3_5(mtp_num_hidden_layers=1) | MTP],
    "Qwen3.5-MoE": [
        model("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", head_dim=256, mtp_num_hidden_layers=1)
        | MTP
    ],
    "Mistral, Mixtral, GLM-4, GLM-4.x MoE, Gemma 3 text, MiniMax-M2, Qwen3-Next": [
        model("glm4_moe", "Glm4MoeForCausalLM", num_nextn_predict_layers=1) | MTP,
        model("qwen3_next", "Qwen3NextForCausalLM"),
    ],
    "DeepSeek-V2, V3 and R1 with MTP, and Kimi-K2": [
        deepseek(num_nextn_predict_layers=1) | MTP,
        deepseek(num_attention_heads=128, num_key_value_heads=128),
    ],
    "DeepSeek-V3.2, GLM-5 and GLM-4.7-Flash, with MTP": [
        model("deepseek_v32", "DeepseekV32ForCausalLM", num_key_value_heads=2),
        glm_5(num_nextn_predict_layers=1) | MTP,
    ],
    "Embedding and reranking with causal models, such as Qwen3's": [QWEN3 | {"runner": "pooling"}],
    "Images through Qwen3.5's vision tower": [VISION | {"limit_mm_per_prompt": {"video": 0}}],
    "Images through Qwen2.5-VL, Qwen3-VL and Qwen3-VL-MoE": [
        model("qwen3_vl", "Qwen3VLForConditionalGeneration") | {"max_model_len": 512}
    ],
    "Video": [VISION | {"limit_mm_per_prompt": {"image": 0}}],
    "Any other family that needs nothing below. On the NPU it starts with a warning": [
        model("phi3", "Phi3ForCausalLM", pad_token_id=0)
    ],
    "bfloat16 and float16": [{"dtype": "bfloat16"}, {"dtype": "float16"}],
    "W8A8 in the compressed-tensors format": [
        compressed(),
        qwen3_moe(quantization_config=compressed()["model"]["quantization_config"]),
    ],
    "ModelSlim's `W8A8`, `W8A8_DYNAMIC`, `W8A8_MIX` and `W4A8_DYNAMIC`": [
        modelslim(kind) for kind in ("W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W4A8_DYNAMIC")
    ],
    "LoRA, with several adapters in a batch": [{"enable_lora": True, "max_loras": 4}],
    "Head sizes 64, 128 and 256": [llama(head_dim=size) for size in (64, 128, 256)],
    "Sliding windows": [
        model(
            "qwen2",
            "Qwen2ForCausalLM",
            use_sliding_window=True,
            sliding_window=8,
            max_window_layers=2,
        )
    ],
    "Chunked prefill and prefix caching": [
        {"enable_chunked_prefill": True, "enable_prefix_caching": True}
    ],
    "`eagle`, `eagle3` and `mtp`": [eagle(), eagle(method="eagle3"), MIMO | MTP],
    "`auto`, the lean drafter and lookup": [
        MIMO | eagle(method="auto", model=None, lean_drafter=True, lookup=True)
    ],
    "Draft trees": [
        MIMO | eagle(method="mtp", model=None, tree_nodes=15),
        eagle(method="lookup", model=None, tree_nodes=15),
    ],
    "`dflash` and `dspark` with Qwen3's layers": [
        block("dflash", "DFlashDraftModel"),
        block("dspark", "Qwen3DSparkModel"),
    ],
    "Lookup alone, and from earlier replies": [
        eagle(method="lookup", model=None, lookup_scope="server")
    ],
    "`draft_model`, `ngram` and `suffix`": [
        eagle(method="draft_model"),
        eagle(method="suffix", model=None),
    ],
    "Temperature, top-k, top-p, penalties, logprobs and structured output": [
        {
            "max_logprobs": -1,
            "structured_outputs_config": StructuredOutputsConfig(backend="xgrammar"),
        }
    ],
    "Full and piecewise graphs": [
        {"compilation_config": {"cudagraph_mode": mode}}
        for mode in ("FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "PIECEWISE")
    ],
    "Tensor parallelism": [{"tensor_parallel_size": 2}],
    "Data parallelism": [{"data_parallel_size": 2}, qwen3_moe() | {"data_parallel_size": 2}],
    "Expert parallelism": [qwen3_moe() | {"data_parallel_size": 2, "enable_expert_parallel": True}],
    "The Ray executor": [{"tensor_parallel_size": 2, "distributed_executor_backend": "ray"}],
    "Prefill and decode on separate servers, by `MooncakeConnector`": [connector()],
    "KV offloading to the host": [{"kv_offloading_size": 1}],
    "Data parallelism over several hosts": [
        qwen3_moe() | {"data_parallel_size": 4, "data_parallel_size_local": 2}
    ],
    "Tensor parallelism over several hosts": [
        {"tensor_parallel_size": 2, "nnodes": 2, "distributed_executor_backend": "mp"}
    ],
    "The `torch` profiler": [{"profiler_config": {"profiler": "torch", "torch_profiler_dir": "."}}],
}


class Row(NamedTuple):
    feature: str
    cuda: str
    npu: str
    refusal: str


@pytest.fixture(scope="module")
def rows():
    page = (Path(__file__).parents[2] / "docs/support.md").read_text(encoding="utf-8")
    unlinked = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", page)
    _, _, *lines = unlinked[unlinked.index("| Feature |") :].partition("\n\n")[0].splitlines()
    rows = [Row(*(cell.strip() for cell in line.split("|")[1:-1])) for line in lines]
    return [row for row in rows if not row.feature.startswith("**")]


def test_each_cell_has_one_of_the_words_that_fit_its_device(rows):
    assert {row.cuda for row in rows} <= {"ran on a GPU", "untested", "NPU only"}
    assert {row.npu for row in rows} <= {"ran on the simulator", "untested", "refused"}


def test_the_refused_rows_are_the_refusals(rows):
    """test_refusals.py reaches each of them from a command line."""
    assert {row.refusal for row in rows if row.npu == "refused"} == {r.name for r in REFUSALS}


def test_the_other_rows_are_those_that_are_tried_below(rows):
    others = [(row.feature, row.refusal) for row in rows if row.npu != "refused"]
    assert others == [(feature, "") for feature in ACCEPTED]


@pytest.mark.parametrize("feature", ACCEPTED)
def test_start_up_accepts(feature, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(torch_npu.npu, "device_count", lambda: 2)
    for arguments in ACCEPTED[feature]:
        config = make_config(tmp_path_factory.mktemp("model"), **arguments)
        assert config.device_config.device_type == "npu"
        assert config.compilation_config.cudagraph_mode
