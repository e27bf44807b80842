"""What the NPU's expert, ModelSlim and model set-up code assumes of vLLM."""

import inspect
from pkgutil import resolve_name

import pytest
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from vllm_accel.backends.npu import experts, layer_check, routers
from vllm_accel.backends.npu.expert_rows import GroupedMethod
from vllm_accel.backends.npu.modelslim import config, linear, model

MODELS = "vllm.model_executor.models"
OVERRIDES = {
    routers.NpuRouter: "_compute_routing",
    GroupedMethod: "apply",
    experts.NpuRoutedExperts: "update_expert_map_info _get_quant_method",
    experts.NpuInt8ExpertsMethod: "create_weights process_weights_after_loading",
    linear.ModelSlimStaticMethod: "create_weights apply",
    linear.ModelSlimDynamicMethod: "create_weights apply",
    config.ModelSlimConfig: (
        "override_quantization_method maybe_update_config apply_vllm_mapper get_quant_method"
    ),
}


def named_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]


@pytest.mark.parametrize("ours", OVERRIDES, ids=lambda ours: ours.__name__)
def test_overrides_have_vllms_parameters(ours):
    stock = next(base for base in ours.__mro__ if base.__module__.startswith("vllm."))
    for name in OVERRIDES[ours].split():
        assert named_parameters(getattr(ours, name)) == named_parameters(getattr(stock, name))


def test_a_loader_builds_its_model_through_the_patched_method():
    assert "self.create_model(" in inspect.getsource(BaseModelLoader.load_model)


def test_qwen3_vl_still_clears_its_image_features_on_a_host_flag():
    qwen = resolve_name(f"{MODELS}.qwen3_vl:Qwen3VLForConditionalGeneration")
    assert "self._clear_deepstack_input_embeds(" in inspect.getsource(qwen.forward)
    source = inspect.getsource(qwen._clear_deepstack_input_embeds)
    assert "deepstack_input_embeds_num_tokens" in source


@pytest.mark.parametrize(
    ("module", "name"),
    list(zip(("qwen3", "qwen3_moe", "glm4_moe"), model._ONLY_READERS, strict=True)),
)
def test_only_qkv_proj_reads_the_input_of_these_layers_attention(module, name):
    assert resolve_name(f"{MODELS}.{module}:{name}")
    attention = resolve_name(f"{MODELS}.{module}:{name.replace('DecoderLayer', 'Attention')}")
    body = inspect.getsource(attention.forward).partition("->")[2]
    assert body.count("hidden_states") == 1 and "self.qkv_proj(hidden_states)" in body


def test_the_supported_recurrent_layer_has_this_name():
    assert resolve_name(f"{MODELS}.qwen3_next:{layer_check._DELTA_NET}")
