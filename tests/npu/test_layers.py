"""vLLM's and Transformers' layers run on the fused operators, and give the CPU's results."""

import pytest
import torch
from transformers import AutoConfig, AutoModel
from transformers.models.llama import modeling_llama
from transformers.models.qwen2 import modeling_qwen2
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm, RMSNormGated
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.models.transformers.fusers.rms_norm import TPAwareRMSNorm
from vllm.model_executor.models.transformers.layers import get_act_and_mul_fn

from tests.npu.configs import SHAPE

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture(autouse=True)
def config():
    config = VllmConfig()
    torch.manual_seed(0)
    with set_current_vllm_config(config), config.kernel_config.ir_op_priority.set_priority():
        yield


def randn(*shape):
    return torch.randn(shape).bfloat16()


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu().float(), expected.float(), atol=0.04, rtol=0.02)


@pytest.mark.parametrize("norm_class", [RMSNorm, TPAwareRMSNorm])
def test_norm(calls, norm_class):
    x, residual, weight = randn(5, 64), randn(5, 64), randn(64)
    norm = norm_class(64, eps=0.5, dtype=torch.bfloat16)
    norm.weight.data = weight.npu()

    def expected(x):
        return torch.nn.functional.rms_norm(x.float(), [64], weight.float(), 0.5)

    assert_close(norm(x.npu()), expected(x))
    normed, total = norm(x.npu(), residual.npu())
    assert_close(normed, expected(x + residual))
    assert_close(total, x + residual)
    assert calls == ["rms_norm", "add_rms_norm"]


def test_a_norm_that_scales_by_one_plus_its_weight(calls):
    x, residual, weight = randn(5, 64), randn(5, 64), randn(64)
    norm = GemmaRMSNorm(64, eps=0.5)
    norm.weight.data = weight.npu()
    normed, total = norm(x.npu(), residual.npu())
    expected = torch.nn.functional.rms_norm(x.float() + residual, [64], 1 + weight.float(), 0.5)
    assert_close(normed, expected)
    assert_close(total, x + residual)
    assert calls == ["rms_norm"]


@pytest.mark.parametrize(("gate", "fused"), [("silu", ["rms_norm"]), ("sigmoid", [])])
def test_gated_norm(calls, gate, fused):
    x, z, weight = randn(5, 2, 64), randn(5, 4, 64), randn(64)
    norm = RMSNormGated(64, 0.5, norm_before_gate=True, activation=gate)
    norm.weight.data = weight.npu()
    expected = torch.nn.functional.rms_norm(x.float(), [64], weight.float(), 0.5)
    expected *= getattr(torch.nn.functional, gate)(z[:, 2:].float())
    assert_close(norm(x.npu(), z.npu()[:, 2:]), expected)
    assert calls == fused


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("positions", [[0, 255, 7], [[0, 9, 200], [3, 255, 200], [80, 1, 200]]])
def test_partial_rotary_with_an_axis_for_each_section(calls, interleaved, positions):
    parameters = {"rope_type": "default", "rope_theta": 10.0, "partial_rotary_factor": 0.25}
    parameters |= {"mrope_section": [11, 11, 10], "mrope_interleaved": interleaved}
    with torch.device("npu"):
        rope = get_rope(256, 256, rope_parameters=parameters, dtype=torch.bfloat16)
    inputs = [x.npu() for x in (torch.tensor(positions), randn(3, 512), randn(3, 256))]
    for actual, wanted in zip(rope(*inputs), rope.forward_native(*inputs), strict=True):
        assert_close(actual, wanted.cpu())
    assert calls == ["mrope"]


@pytest.mark.parametrize("make", [SiluAndMul, lambda: get_act_and_mul_fn("silu")])
def test_swiglu(calls, make):
    x = randn(1, 5, 64)
    assert_close(make()(x.npu()), torch.nn.functional.silu(x[..., :32]) * x[..., 32:])
    assert calls == ["swiglu"]


@pytest.mark.parametrize("parameters", [{"rope_type": "default"}, LLAMA3_ROPE])
def test_vllm_rotary(calls, parameters):
    rope = get_rope(64, 256, rope_parameters=parameters, dtype=torch.bfloat16)
    positions, qkv = torch.tensor([0, 255, 7]), randn(3, 4 * 64)
    query, key, _ = qkv.split([128, 64, 64], dim=-1)
    expected = rope.forward_static(positions, query, key, 64, 64, rope.cos_sin_cache.cpu(), True)

    query, key, _ = qkv.npu().split([128, 64, 64], dim=-1)
    for actual, wanted in zip(rope(positions.npu(), query, key), expected, strict=True):
        assert_close(actual, wanted)
    assert calls == ["mrope"]


@pytest.mark.parametrize("modeling", [modeling_llama, modeling_qwen2])
@pytest.mark.parametrize(
    ("heads", "size", "joint"), [(4, 64, True), (70, 128, True), (80, 128, False), (4, 256, False)]
)
def test_transformers_rotary_is_fused_on_the_npu_alone(calls, modeling, heads, size, joint):
    angles = torch.randn(1, 5, size // 2).repeat(1, 1, 2)
    inputs = [randn(1, 5, count, size).transpose(1, 2) for count in (heads, 2)]
    inputs += [angles.cos().bfloat16(), angles.sin().bfloat16()]
    expected = modeling.apply_rotary_pos_emb(*inputs)
    assert calls == []

    rotated = modeling.apply_rotary_pos_emb(*(x.npu() for x in inputs))
    for actual, wanted in zip(rotated, expected, strict=True):
        assert_close(actual, wanted)
    assert calls == (["apply_rotary_pos_emb"] if joint else ["rotary_mul"] * 2)


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
@torch.no_grad()
def test_a_transformers_layer_adds_attentions_residual_inside_vllms_norm(calls, model_type):
    config = AutoConfig.for_model(model_type, **SHAPE)
    model = AutoModel.from_config(config, dtype=torch.bfloat16)
    layer, x = model.layers[0], randn(1, 5, SHAPE["hidden_size"])
    for weight in layer.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5 if weight.dim() == 2 else 0.5)
    layer.self_attn.forward = lambda hidden_states, **_: (hidden_states.flip(1), None)
    expected = layer(x)

    norm = TPAwareRMSNorm(SHAPE["hidden_size"], eps=model.config.rms_norm_eps)
    norm.weight = layer.post_attention_layernorm.weight
    layer.post_attention_layernorm = norm
    assert_close(layer.npu()(x.npu()), expected)
    assert calls == ["add_rms_norm"]
