"""Each row of the table of refusals, reached through vLLM's own arguments."""

import json
import os
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig
from vllm import EngineArgs
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.model_executor.models import registry

from vllm_accel.backends.npu.refusals import REFUSALS
from vllm_accel.errors import AccelError

SHAPE = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "dtype": "bfloat16",
}
HEAD = "the folder of a Llama-shaped head"
EAGLE = {"method": "eagle", "model": HEAD, "num_speculative_tokens": 2}


def model(model_type, architecture, **settings):
    return {"model": {"model_type": model_type, "architectures": [architecture], **settings}}


def llama(**settings):
    return model("llama", "LlamaForCausalLM", **settings)


def eagle(**settings):
    return {"speculative_config": EAGLE | settings}


# The refusal's name, what its message must quote, and the engine's arguments.
CASES = [
    ("hybrid and recurrent models", "Qwen3Next", model("qwen3_next", "Qwen3NextForCausalLM")),
    ("latent attention", "DeepseekV3", model("deepseek_v3", "DeepseekV3ForCausalLM")),
    ("mixture-of-experts models", "Qwen3Moe", model("qwen3_moe", "Qwen3MoeForCausalLM")),
    ("multimodal models", "Llava", model("llava", "LlavaForConditionalGeneration")),
    ("pooling", "Qwen3", model("qwen3", "Qwen3ForCausalLM") | {"runner": "pooling"}),
    ("this model family", "Phi3", model("phi3", "Phi3ForCausalLM", pad_token_id=0)),
    ("quantisation", "fp8", {"quantization": "fp8"}),
    (
        "quantisation",
        "awq",
        llama(
            quantization_config={
                "quant_method": "awq",
                "bits": 4,
                "group_size": 128,
                "zero_point": True,
            },
            dtype="float16",
        ),
    ),
    ("quantisation", "draft_lm_head", eagle(draft_lm_head_quantization="fp8")),
    ("this dtype", "float32", {"dtype": "float32"}),
    ("this attention shape", "head size 96", llama(head_dim=96)),
    ("this attention shape", "128 query heads", llama(num_attention_heads=128)),
    ("a quantised or converted KV cache", "fp8", {"kv_cache_dtype": "fp8"}),
    ("a quantised or converted KV cache", "fp8", eagle(kv_cache_dtype="fp8")),
    ("this block size", "16", {"block_size": 16}),
    ("this context length", "300000", llama(max_position_embeddings=300_000)),
    ("this batch size", "5000", {"max_num_seqs": 5000, "max_num_batched_tokens": 8192}),
    ("this speculative method", "ngram", eagle(method="ngram", model=None, prompt_lookup_max=3)),
    ("this speculative method", "draft_model", eagle(method="draft_model")),
    (
        "this speculative option",
        "parallel_drafting",
        eagle(method="eagle3", parallel_drafting=True),
    ),
    ("several devices", "--tensor-parallel-size", {"tensor_parallel_size": 2}),
    ("several devices", "--pipeline-parallel-size", {"pipeline_parallel_size": 2}),
    ("several devices", "--data-parallel-size", {"data_parallel_size": 2}),
    ("LoRA", "--enable-lora", {"enable_lora": True}),
    ("sleep mode", "--enable-sleep-mode", {"enable_sleep_mode": True}),
    ("connectors", "--kv-offloading-size", {"kv_offloading_size": 1}),
    ("weight offloading", "--cpu-offload-gb", {"cpu_offload_gb": 1}),
    ("another attention backend", "FLASH_ATTN", {"attention_backend": "FLASH_ATTN"}),
    (
        "torch.compile",
        "mode",
        {"compilation_config": {"mode": 3}, "env": {"VLLM_USE_BREAKABLE_CUDAGRAPH": "0"}},
    ),
    ("batch invariance", "VLLM_BATCH_INVARIANT", {"env": {"VLLM_BATCH_INVARIANT": "1"}}),
    ("float64 sampling", "--use-fp64-gumbel", {"use_fp64_gumbel": True}),
    ("watermarking", "--watermark-config", {"watermark_config": {"key": 1}}),
    ("graphs with this launch mode", "TASK_QUEUE_ENABLE=2", {"env": {"TASK_QUEUE_ENABLE": "2"}}),
    ("graphs with this launch mode", "BLOCKING=1", {"env": {"ASCEND_LAUNCH_BLOCKING": "1"}}),
]


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Builds the engine's configuration, for folders that hold no weights."""
    # vLLM would start a process, and import itself again, for each architecture.
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())

    def save(name, settings):
        config = AutoConfig.for_model(**SHAPE | settings)
        (tmp_path / name).mkdir()
        text = json.dumps(json.loads(config.to_json_string(use_diff=False)))
        (tmp_path / name / "config.json").write_text(text)
        return str(tmp_path / name)

    def configure(model=None, env=(), speculative_config=None, **arguments):
        if speculative_config and speculative_config.get("model") == HEAD:
            speculative_config = speculative_config | {"model": save("head", llama()["model"])}
        with patch.dict(os.environ, env):
            return EngineArgs(
                model=save("target", model or llama()["model"]),
                speculative_config=speculative_config,
                skip_tokenizer_init=True,
                **arguments,
            ).create_engine_config()

    return configure


def test_every_refusal_has_a_case():
    assert {case[0] for case in CASES} == {refusal.name for refusal in REFUSALS}


@pytest.mark.parametrize(("name", "quoted", "arguments"), CASES, ids=[case[1] for case in CASES])
def test_refused_by_name(configure, name, quoted, arguments):
    with pytest.raises(AccelError, match=rf"does not support {name} \([^)]*{quoted}[^)]*\)\. \w"):
        configure(**arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        eagle(),
        eagle(method="eagle3"),
        model("qwen2", "Qwen2ForCausalLM") | {"dtype": "float16", "kv_cache_dtype": "float16"},
        model("qwen3", "Qwen3ForCausalLM", head_dim=256) | {"block_size": 128},
        model("qwen2", "MiMoForCausalLM", num_nextn_predict_layers=1)
        | eagle(method="mtp", model=None),
        # The name that vLLM had for it before.
        model("qwen2", "MiMoForCausalLM", num_nextn_predict_layers=1)
        | eagle(method="mimo_mtp", model=None),
    ],
)
def test_accepted_with_graphs_and_no_compiler(configure, arguments):
    config = configure(**arguments)
    assert config.cache_config.block_size == 128
    assert config.compilation_config.mode == CompilationMode.NONE
    assert config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE


def test_a_float32_checkpoint_is_served_in_bfloat16(configure):
    assert configure(**llama(dtype="float32")).model_config.dtype == torch.bfloat16


def test_blocking_launches_are_fine_without_graphs(configure):
    config = configure(enforce_eager=True, env={"ASCEND_LAUNCH_BLOCKING": "1"})
    assert config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE
