"""Reads vLLM's model, native or through its Transformers backend, into fused layers."""

from functools import partial
from typing import Any, NamedTuple

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention as AttentionLayer
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import _encode_layer_name
from vllm.v1.attention.backend import AttentionType

from vllm_accel.backends.fused_pass import (
    ATTENTION_BACKENDS,
    Attention,
    DeltaNet,
    DeltaRule,
    Experts,
    FusedLayer,
    FusedModel,
    LayerState,
    Mlp,
    Norm,
    Ring,
    Rotary,
    SharedExpert,
    fp8_cache_scales,
)
from vllm_accel.target import NotCovered
from vllm_accel.target.rotary import native_rotary, transformers_rotary
from vllm_accel.target.weights import read_experts, read_linear


class Family(NamedTuple):
    """`module` has the classes `prefix`Model and `prefix`DecoderLayer, which `models` wrap."""

    module: str
    prefix: str
    models: tuple[str, ...]
    norm_offset: float = 0.0


_NATIVE, _TRANSFORMERS = "vllm.model_executor.models", ("TransformersForCausalLM",)
_QWEN3_5_MTP = "vllm.models.qwen3_5.nvidia.mtp.Qwen3_5MultiTokenPredictor"
_QWEN3_5 = Family(
    "vllm.models.qwen3_5.nvidia.model",
    "Qwen3_5",
    (
        "Qwen3_5ForCausalLM",
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForConditionalGeneration",
    ),
    norm_offset=1.0,
)
# A checkpoint's `architectures` do not say which code runs it, and a layer that only looks like
# one of these could differ in ways that a short trial does not show.
FAMILIES = (
    Family("transformers.models.llama.modeling_llama", "Llama", _TRANSFORMERS),
    Family("transformers.models.mistral.modeling_mistral", "Mistral", _TRANSFORMERS),
    Family("transformers.models.qwen2.modeling_qwen2", "Qwen2", _TRANSFORMERS),
    Family("transformers.models.qwen3.modeling_qwen3", "Qwen3", _TRANSFORMERS),
    Family(f"{_NATIVE}.mistral", "Mistral", ("MistralForCausalLM",)),
    Family(f"{_NATIVE}.mixtral", "Mixtral", ("MixtralForCausalLM",)),
    Family(f"{_NATIVE}.qwen3", "Qwen3", ("Qwen3ForCausalLM",)),
    Family(f"{_NATIVE}.qwen3_moe", "Qwen3Moe", ("Qwen3MoeForCausalLM",)),
    _QWEN3_5,
)


class Reading(NamedTuple):
    """A model's layers, and the modules of vLLM's that hold their caches."""

    model: FusedModel
    attentions: list[AttentionLayer]
    delta_nets: list[Any]


def read_model(model: Any, max_model_len: int) -> Reading:
    """The KV cache must be allocated."""
    decoder: Any = getattr(getattr(model, "language_model", model), "model", None)
    family = _family_of(model, decoder)
    shared_rotary = None
    if hasattr(decoder, "rotary_emb"):
        shared_rotary = transformers_rotary(decoder.rotary_emb, decoder.norm.weight, max_model_len)
    layers = [_read_layer(layer, family, shared_rotary) for layer in decoder.layers]
    # The Transformers backend keeps these on the whole model, and native models on the decoder.
    taps = getattr(model, "aux_hidden_state_layers", ()) or getattr(
        decoder, "aux_hidden_state_layers", ()
    )
    return Reading(
        FusedModel(layers, _norm(decoder.norm, family), tuple(taps)),
        [layer.self_attn.attn for layer in decoder.layers if hasattr(layer, "self_attn")],
        [layer.linear_attn for layer in decoder.layers if hasattr(layer, "linear_attn")],
    )


def read_drafter(model: Any) -> Reading:
    """What follows an MTP drafter's input projection."""
    predictor: Any = getattr(model, "model", None)
    if _class_of(predictor) != _QWEN3_5_MTP or len(predictor.layers) != 1:
        raise NotCovered(f"it runs as {type(model).__name__}, not as one layer of Qwen3.5")
    [layer] = predictor.layers
    fused = FusedModel([_read_layer(layer, _QWEN3_5, None)], _norm(predictor.norm, _QWEN3_5), ())
    return Reading(fused, [layer.self_attn.attn], [])


def _class_of(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def _family_of(model: Any, decoder: Any) -> Family:
    layers = {_class_of(layer) for layer in getattr(decoder, "layers", ())}
    for family in FAMILIES:
        prefix = f"{family.module}.{family.prefix}"
        known = _class_of(decoder) == f"{prefix}Model" and layers == {f"{prefix}DecoderLayer"}
        if known and type(model).__name__ in family.models:
            return family
    code = type(decoder if type(model).__name__ in _TRANSFORMERS else model).__name__
    raise NotCovered(f"it runs as {code}, not as Llama, Mistral, Mixtral, Qwen2, Qwen3 or Qwen3.5")


def _read_layer(layer: Any, family: Family, shared_rotary: Rotary | None) -> FusedLayer:
    parts = dict(layer.named_children()) | dict(layer.named_parameters(recurse=False))
    mixer_norm = _norm(parts.pop("input_layernorm"), family)
    ffn_norm = _norm(parts.pop("post_attention_layernorm"), family)
    mixer: Attention | DeltaNet
    if "linear_attn" in parts:
        mixer = _delta_net(parts.pop("linear_attn"))
    else:
        mixer = _attention(parts.pop("self_attn"), family, shared_rotary)
    block = parts.pop("mlp" if "mlp" in parts else "block_sparse_moe")
    if parts:
        raise NotCovered(f"its layers also have {', '.join(sorted(parts))}")
    ffn = _experts(block) if hasattr(block, "experts") else _mlp(block)
    return FusedLayer(mixer_norm, mixer, ffn_norm, ffn)


def _norm(norm: Any, family: Family) -> Norm:
    if not family.norm_offset and not isinstance(norm, RMSNorm):
        raise NotCovered(f"it has a {type(norm).__name__} where Llama has an RMSNorm")
    return Norm(norm.weight, norm.variance_epsilon, family.norm_offset)


def _attention(block: Any, family: Family, shared_rotary: Rotary | None) -> Attention:
    layer = block.attn
    if getattr(block, "do_llama_4_scaling", False):
        raise NotCovered("it scales its queries by their position")
    if (backend := layer.attn_backend.get_name()) not in ATTENTION_BACKENDS:
        raise NotCovered(f"its attention backend is {backend}")
    causal = type(layer) is AttentionLayer and layer.attn_type == AttentionType.DECODER
    if layer.impl.logits_soft_cap or not causal:
        raise NotCovered("its attention is not plain causal attention")
    cache_scales = fp8_cache_scales(layer)
    if cache_scales is None and layer.kv_cache.dtype != layer.dtype:
        raise NotCovered(f"its KV cache is {layer.kv_cache_dtype}")
    qk_norms = None
    if hasattr(block, "q_norm"):
        qk_norms = _norm(block.q_norm, family), _norm(block.k_norm, family)
    return Attention(
        qkv=read_linear(block, "qkv_proj"),
        output=read_linear(block, "o_proj"),
        rotary=shared_rotary or native_rotary(block.rotary_emb),
        head_size=layer.head_size,
        scale=layer.impl.scale,
        window=layer.sliding_window,
        qk_norms=qk_norms,
        gated=getattr(block, "attn_output_gate", False),
        cache_scales=cache_scales,
    )


def _delta_net(block: Any) -> DeltaNet:
    return DeltaNet(
        qkvz=read_linear(block, "in_proj_qkvz"),
        ba=read_linear(block, "in_proj_ba"),
        output=read_linear(block, "out_proj"),
        recur=partial(_recur, block),
        rule=_delta_rule(block),
    )


def _delta_rule(block: Any) -> DeltaRule | None:
    # Drafts need ReplaySSM's ring. With no speculation, vLLM gives that ring another meaning.
    has_one_state = bool(block.num_spec) == block.use_replayssm
    is_silu = block.activation == block.norm.activation == "silu"
    if not (has_one_state and is_silu and block.beta_scale == 1 and block.conv1d.bias is None):
        return None
    norm = Norm(block.norm.weight, block.norm.eps)
    return DeltaRule(block.conv1d.weight.flatten(1), block.A_log, block.dt_bias, norm)


def read_states(reading: Reading) -> list[LayerState]:
    """Each Gated DeltaNet layer's for the forward context's batch, or none with no `DeltaRule`."""
    mixers = (layer.mixer for layer in reading.model.layers)
    if not any(isinstance(mixer, DeltaNet) and mixer.rule for mixer in mixers):
        return []
    metadata: Any = get_forward_context().attn_metadata
    return [_state(block, metadata[block.prefix]) for block in reading.delta_nets]


def _state(block: Any, metadata: Any) -> LayerState:
    convolution, recurrent = block.kv_cache[:2]
    convolution = convolution if is_conv_state_dim_first() else convolution.mT
    if not block.num_spec:
        return LayerState(convolution, recurrent, metadata.non_spec_state_indices_tensor)
    updates, keys, decays, counters = block.kv_cache[2:]
    ring = Ring(updates, keys, decays, counters[:, 0], counters[:, 1], block.replayssm_buffer_len)
    blocks = metadata.spec_state_indices_tensor[:, 0]
    return LayerState(convolution, recurrent, blocks, ring, metadata.num_accepted_tokens)


def _recur(block: Any, qkvz: torch.Tensor, ba: torch.Tensor) -> torch.Tensor:
    """vLLM's convolution, recurrence and gated norm, on the forward context's states."""
    out = qkvz.new_empty(len(qkvz), block.num_v_heads, block.head_v_dim)
    name = _encode_layer_name(block.prefix)
    torch.ops.vllm.qwen_gdn_attention_core_fused_norm_packed(qkvz, ba, out, layer_name=name)
    return out.flatten(1)


def _mlp(block: Any) -> Mlp:
    activation = getattr(block.act_fn, "act", block.act_fn)  # The Transformers backend wraps it.
    if not isinstance(activation, SiluAndMul):
        raise NotCovered(f"its activation is {type(activation).__name__}")
    return Mlp(read_linear(block, "gate_up_proj"), read_linear(block, "down_proj"))


def _experts(block: Any) -> Experts:
    experts = read_experts(block)
    if getattr(block, "shared_expert", None) is None:
        return experts
    mlp = _mlp(block.shared_expert)
    for own, routed in zip(mlp, (experts.gate_up, experts.down), strict=True):
        if not own.is_like(routed):
            raise NotCovered("its shared expert differs from the others in size or format")
    return experts._replace(shared=SharedExpert(mlp, block.shared_expert_gate.weight))
