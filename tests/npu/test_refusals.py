"""Each row of the table of refusals, reached through vLLM's own arguments."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from vllm.config import CompilationMode, CUDAGraphMode

from tests.config.checkpoints import SELECTOR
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
from vllm_accel.backends.npu.refusals import REFUSALS, families
from vllm_accel.errors import AccelError


def hunyuan(expert_sizes):
    """Its config.json gives the experts' size for each layer."""
    settings = {"num_experts": 4, "moe_topk": 2, "moe_intermediate_size": expert_sizes}
    return model("hunyuan_v1_moe", "HunYuanMoEV1ForCausalLM", **settings)


MIXED_WINDOWS = model(
    "qwen3", "Qwen3ForCausalLM", use_sliding_window=True, sliding_window=8, max_window_layers=2
)
OTHER_HYBRIDS = "recurrent layers other than Gated DeltaNet"
ATTENTION = "this kind of attention"
GEMMA_3 = model("gemma3", "Gemma3ForConditionalGeneration") | {"max_model_len": 512}
EXCHANGES = "other exchanges between ranks"
RECURRENT_KERNELS = "other kernels for recurrent layers"
VISION_KERNELS = "other kernels or graphs for the vision tower"
VISION = model("qwen3_5", "Qwen3_5ForConditionalGeneration") | {"max_model_len": 512}
SLIM = "this ModelSlim checkpoint"
QUAROT = modelslim(optional={"quarot": {"rotation_map": {"global_rotation": "q.safetensors"}}})
SMOOTHED = modelslim(**{"model.layers.0.post_attention_layernorm.bias": "FLOAT"})
CHANGED_INPUTS = "LoRA on a rotated or smoothed checkpoint"
PACKED = {"format": "pack-quantized"}
UNEQUAL = {"prefill": {"dp_size": 2, "tp_size": 8}, "decode": {"dp_size": 32, "tp_size": 1}}
ONLINE = {"linear": "fp8_per_tensor"}
# The refusal's name, what its message must quote, and the engine's arguments.
TWO_WAY_WINDOW = {"use_swa": True, "swa_window_size": 8, "causal": False}
CASES = [
    (OTHER_HYBRIDS, "Mamba2", model("mamba2", "Mamba2ForCausalLM", num_heads=4)),
    (RECURRENT_KERNELS, "--gdn-prefill-backend", qwen3_5() | {"gdn_prefill_backend": "flashinfer"}),
    (RECURRENT_KERNELS, "--use-replayssm", qwen3_5() | {"use_replayssm": True}),
    (RECURRENT_KERNELS, "LAYOUT=DS", qwen3_5() | {"env": {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}}),
    (RECURRENT_KERNELS, "KERNEL=cuda", qwen3_5() | {"env": {"VLLM_GDN_DECODE_KERNEL": "cuda"}}),
    ("this convolution", "3 taps", qwen3_5(linear_conv_kernel_dim=3)),
    (
        VISION_KERNELS,
        "--mm-encoder-attn-backend",
        VISION | {"mm_encoder_attn_backend": "FLASH_ATTN"},
    ),
    (
        VISION_KERNELS,
        "cudagraph_mm",
        VISION | {"compilation_config": {"cudagraph_mm_encoder": True}},
    ),
    ("this block size", "192", qwen3_5() | {"block_size": 192}),
    ("latent attention of this shape", "kv_lora_rank 256", deepseek(kv_lora_rank=256)),
    ("latent attention of this shape", "v_head_dim 64", deepseek(v_head_dim=64)),
    ("latent attention of this shape", "index_topk 4096", glm_5(index_topk=4096)),
    ("latent attention by other code", "VLLM_MLA", deepseek() | {"env": {"VLLM_MLA_DISABLE": "1"}}),
    ("latent attention beside windows or recurrent layers", "V3", deepseek(sliding_window=8)),
    ("so many drafts with latent attention", "16", deepseek() | eagle(num_speculative_tokens=16)),
    ("so many experts", "2048 experts", qwen3_moe(num_experts=2048)),
    ("int8 or expert layers this wide", "moe_inter", qwen3_moe(moe_intermediate_size=65_536)),
    ("int8 or expert layers this wide", "65536", compressed(intermediate_size=65_536)),
    ("int8 or expert layers this wide", "70000", hunyuan([128, 70_000, 128, 128])),
    ("experts through Transformers", "HunYuan", hunyuan([128] * 4)),
    ("experts through Transformers", "Moe", qwen3_moe() | {"model_impl": "transformers"}),
    ("other kernels or balancing for experts", "--moe-b", qwen3_moe() | {"moe_backend": "triton"}),
    (
        "other kernels or balancing for experts",
        "--expert-placement",
        qwen3_moe() | {"expert_placement_strategy": "round_robin"},
    ),
    (ATTENTION, "a soft cap", model("gemma2", "Gemma2ForCausalLM")),
    (ATTENTION, "sinks", model("gpt_oss", "GptOssForCausalLM")),
    (ATTENTION, "ALiBi", llama(alibi=True)),
    (ATTENTION, "sparse", llama(index_topk=2048)),
    ("quantisation", "float8 static channel weights", compressed({"type": "float"})),
    ("quantisation", "int4 static channel weights", compressed({"num_bits": 4})),
    ("quantisation", "group weights", compressed({"strategy": "group", "group_size": 64})),
    ("quantisation", "asymmetric int8 dynamic", compressed(inputs={"symmetric": False})),
    ("quantisation", "16-bit activations", compressed(inputs=None, sections=PACKED)),
    ("quantisation", "format pack-quantized", compressed(sections=PACKED)),
    ("quantisation", "sparse", compressed(sections={"sparsity_config": {"format": "sparse-24"}})),
    ("quantisation", "kv_cache_scheme", compressed(sections={"kv_cache_scheme": {"num_bits": 8}})),
    ("quantisation", "--quantization-config", compressed() | {"quantization_config": ONLINE}),
    ("two-way attention over images", "Gemma3", GEMMA_3),
    ("pooling with an encoder", "Bert", model("bert", "BertModel")),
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
    (SLIM, "W8A16", modelslim("W8A16")),
    (SLIM, "W4A4_MXFP4", modelslim("W4A4_MXFP4")),
    (SLIM, "kv_cache_type C8", modelslim(kv_cache_type="C8")),
    (SLIM, "fa_quant_type", modelslim(fa_quant_type="FAKQuant")),
    (SLIM, "group_size 256", modelslim("W4A8_DYNAMIC", group_size=256)),
    (SLIM, "unpacked layout", {"modelslim": {"a.weight": "W4A8_DYNAMIC"}}),
    (SLIM, "at run time", modelslim(metadata={"quarot": {"max_tp_size": 4}})),
    (SLIM, "kv_b_proj", modelslim(layer="self_attn.kv_b_proj")),
    (SLIM, "experts with a bias", modelslim(**{"mlp.experts.3.up_proj.bias": "FLOAT"})),
    (
        SLIM,
        "FLOAT beside W8A8",
        {"modelslim": {"a.experts.0.w1.weight": "W8A8", "a.experts.1.w1.weight": "FLOAT"}},
    ),
    ("this drafter with a QuaRot checkpoint", "eagle", QUAROT | eagle()),
    ("this dtype", "float32", {"dtype": "float32"}),
    ("this attention shape", "head size 96", llama(head_dim=96)),
    ("this attention shape", "128 query heads", llama(num_attention_heads=128)),
    ("a quantised or converted KV cache", "fp8", {"kv_cache_dtype": "fp8"}),
    ("a quantised or converted KV cache", "fp8", eagle(kv_cache_dtype="fp8")),
    ("windows in only some layers of vLLM's Qwen3", "Qwen3", MIXED_WINDOWS),
    ("this block size", "16", {"block_size": 16}),
    ("this context length", "300000", llama(max_position_embeddings=300_000)),
    ("this batch size", "5000", {"max_num_seqs": 5000, "max_num_batched_tokens": 8192}),
    (
        "this speculative method",
        "extract_hidden_states",
        eagle(
            method="extract_hidden_states",
            model=None,
            num_speculative_tokens=1,
            draft_model_config={"hf_config": {"eagle_aux_hidden_state_layer_ids": [1]}},
        ),
    ),
    (
        "this block drafter",
        "two-way window",
        block(
            "dflash",
            "DFlashDraftModel",
            dflash={"use_swa": True, "swa_window_size": 8, "causal": False},
        ),
    ),
    ("this block drafter", "DFlash2", block("dflash", "DFlash2DraftModel", dflash=SELECTOR)),
    ("adaptive verification", "enable_adaptive", eagle(enable_adaptive_verification=True)),
    (
        "an MTP drafter with a layer for each draft step",
        "2 layers",
        model("qwen2", "MiMoForCausalLM", num_nextn_predict_layers=2)
        | eagle(method="mtp", model=None),
    ),
    ("these profiler settings", "profiler cuda", {"profiler_config": {"profiler": "cuda"}}),
    ("pipeline parallelism", "--pipeline-parallel-size", {"pipeline_parallel_size": 2}),
    (
        "context parallelism",
        "--decode-context-parallel-size",
        {"tensor_parallel_size": 2, "decode_context_parallel_size": 2},
    ),
    (EXCHANGES, "--all2all-backend", {"all2all_backend": "deepep_low_latency"}),
    (EXCHANGES, "--enable-dbo", {"tensor_parallel_size": 2, "enable_dbo": True}),
    (
        EXCHANGES,
        "--enable-batch-sharded-sampling",
        {"tensor_parallel_size": 2, "enable_batch_sharded_sampling": True},
    ),
    ("more ranks than devices", "64 ranks", {"tensor_parallel_size": 2, "data_parallel_size": 32}),
    ("LoRA on experts or vision towers", "--enable-lora", qwen3_moe() | {"enable_lora": True}),
    (CHANGED_INPUTS, "QuaRot", QUAROT | {"enable_lora": True}),
    (CHANGED_INPUTS, "smoothing", SMOOTHED | {"enable_lora": True}),
    ("sleep mode", "--enable-sleep-mode", {"enable_sleep_mode": True}),
    (
        "vllm-ascend's connectors",
        'V1; write .*"kv_connector": "MooncakeConnector", "kv_role": "kv_consumer"',
        connector("MooncakeConnectorV1"),
    ),
    ("this KV connector", "NixlConnector", connector("NixlConnector")),
    ("this KV connector", "AscendStoreConnector", connector("AscendStoreConnector")),
    ("this KV connector", "transfer_mode layerwise", connector(transfer_mode="layerwise")),
    ("this KV connector", "size beside Mooncake", connector() | {"kv_offloading_size": 1}),
    (
        "this KV connector",
        "--kv-offloading-backend",
        {"kv_offloading_size": 1, "kv_offloading_backend": "lmcache"},
    ),
    ("unequal tensor parallelism between prefill and decode", "1 and 8", connector(**UNEQUAL)),
    (
        "encoder and weight connectors",
        "--weight-transfer-config",
        {"weight_transfer_config": {"backend": "nccl"}},
    ),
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
def configure(tmp_path):
    return partial(make_config, tmp_path)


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
        qwen3_moe() | eagle(),
        deepseek() | connector(**UNEQUAL),
        QUAROT | eagle(method="eagle3"),
        modelslim(**{"model.layers.0.self_attn.q_proj.bias": "FLOAT"}) | {"enable_lora": True},
        modelslim(kv_cache_type=None) | {"quantization": "ascend"} | eagle(),
        # An older ModelSlim copies the source model's config.json as it is.
        modelslim() | llama(quantization_config={"quant_method": "fp8"}),
        GEMMA_3 | {"language_model_only": True},
        compressed(sections={"sparsity_config": {"format": "dense", "global_sparsity": 1.2}}),
        compressed({"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}) | eagle(),
        MIXED_WINDOWS | {"model_impl": "transformers"},
        model("qwen2", "Qwen2ForCausalLM") | {"dtype": "float16", "kv_cache_dtype": "float16"},
        model("qwen3", "Qwen3ForCausalLM", head_dim=256) | {"block_size": 128},
        model("qwen2", "MiMoForCausalLM", num_nextn_predict_layers=1)
        | eagle(method="mtp", model=None),
        qwen3_5(mtp_num_hidden_layers=1) | eagle(method="qwen3_5_mtp", model=None),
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


def test_only_an_untested_family_gets_a_warning(tmp_path_factory):
    with patch.object(families, "logger") as logger:
        make_config(tmp_path_factory.mktemp("llama"), **eagle())
        logger.warning_once.assert_not_called()
        make_config(
            tmp_path_factory.mktemp("phi"), **model("phi3", "Phi3ForCausalLM", pad_token_id=0)
        )
    assert logger.warning_once.call_args.args[1] == "Phi3ForCausalLM"


def test_a_float32_checkpoint_is_served_in_bfloat16(configure):
    assert configure(**llama(dtype="float32")).model_config.dtype == torch.bfloat16


def test_blocking_launches_are_fine_without_graphs(configure):
    config = configure(enforce_eager=True, env={"ASCEND_LAUNCH_BLOCKING": "1"})
    assert config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE
