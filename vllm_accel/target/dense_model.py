"""Finds a dense decoder's weights in vLLM's model, native or through its Transformers backend."""

from typing import Any, cast

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.offloader import NoopOffloader, get_offloader

from vllm_accel.backends.fused_pass import DenseLayer, DenseModel, Linear

# A layer that only looks like theirs could differ in ways that a short trial does not show.
ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
ATTENTION_BACKENDS = ("FLASH_ATTN", "TRITON_ATTN")
_PARTS = {"self_attn", "mlp", "input_layernorm", "post_attention_layernorm"}
# Drafts may stand this far past the longest sequence.
_SPARE_POSITIONS = 64


class NotCovered(Exception):
    """The fused pass cannot stand in for this model's. The message says why."""


def read_model(model: Any, config: VllmConfig) -> tuple[DenseModel, list[Attention]]:
    """The weights, and each layer's attention. The KV cache must be allocated."""
    _check_engine(config)
    decoder = model.model
    eps = _norm(decoder.norm).variance_epsilon
    layers = [_read_layer(layer, eps) for layer in decoder.layers]
    # The Transformers backend keeps these on the whole model, and native models on the decoder.
    taps = getattr(model, "aux_hidden_state_layers", ()) or getattr(
        decoder, "aux_hidden_state_layers", ()
    )
    attentions = [layer.self_attn.attn for layer in decoder.layers]
    rotations = _rotations(decoder, config.model_config.max_model_len)
    if rotations.shape[1] != attentions[0].head_size:
        raise NotCovered("its rotary embedding turns only a part of each head")
    return DenseModel(layers, decoder.norm.weight, eps, rotations, taps), attentions


def _check_engine(config: VllmConfig) -> None:
    architecture = config.model_config.architectures[0]
    reasons = {
        f"{architecture} is not a dense Llama, Mistral, Qwen2 or Qwen3": (
            architecture not in ARCHITECTURES
        ),
        "the model is spread over several devices": config.parallel_config.world_size_across_dp > 1,
        "LoRA is enabled": config.lora_config is not None,
        "weights are offloaded": not isinstance(get_offloader(), NoopOffloader),
        "VLLM_BATCH_INVARIANT is set": envs.VLLM_BATCH_INVARIANT,
    }
    for reason, applies in reasons.items():
        if applies:
            raise NotCovered(reason)


def _read_layer(layer: Any, eps: float) -> DenseLayer:
    if unusual := {name for name, _ in layer.named_children()} ^ _PARTS:
        raise NotCovered(f"its layers differ from Llama's in {', '.join(sorted(unusual))}")
    block, mlp = layer.self_attn, layer.mlp
    qkv, output = _linear(block, "qkv_proj"), _linear(block, "o_proj")
    gate_up, down = _linear(mlp, "gate_up_proj"), _linear(mlp, "down_proj")
    activation = getattr(mlp.act_fn, "act", mlp.act_fn)  # The Transformers backend wraps it.
    if not isinstance(activation, SiluAndMul):
        raise NotCovered(f"its activation is {type(activation).__name__}")
    if getattr(block, "do_llama_4_scaling", False):
        raise NotCovered("it scales its queries by their position")
    _check_attention(block.attn, qkv.weight.dtype)
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    norms += [block.q_norm, block.k_norm] if hasattr(block, "q_norm") else []
    if any(_norm(norm).variance_epsilon != eps for norm in norms):
        raise NotCovered("its norms differ in their epsilon")
    first, second, *qk_norms = (norm.weight for norm in norms)
    return DenseLayer(
        attention_norm=first,
        qkv=qkv,
        qk_norms=(qk_norms[0], qk_norms[1]) if qk_norms else None,
        scale=block.attn.impl.scale,
        window=block.attn.sliding_window,
        output=output,
        mlp_norm=second,
        gate_up=gate_up,
        down=down,
    )


def _linear(parent: Any, name: str) -> Linear:
    layer: Any = getattr(parent, name, None)
    if not isinstance(layer, LinearBase):
        raise NotCovered(f"its layers have no {name} of vLLM's")
    if type(layer.quant_method) is not UnquantizedLinearMethod:
        raise NotCovered("its weights are quantised")
    return Linear(cast(torch.Tensor, layer.weight), cast(torch.Tensor | None, layer.bias))


def _norm(norm: Any) -> RMSNorm:
    if not isinstance(norm, RMSNorm):
        raise NotCovered(f"it has a {type(norm).__name__} where Llama has an RMSNorm")
    return norm


def _check_attention(attention: Any, dtype: torch.dtype) -> None:
    if (backend := attention.attn_backend.get_name()) not in ATTENTION_BACKENDS:
        raise NotCovered(f"its attention backend is {backend}")
    if attention.impl.logits_soft_cap or type(attention) is not Attention:
        raise NotCovered("its attention is not plain causal attention")
    if attention.kv_cache.dtype != dtype:
        raise NotCovered(f"its KV cache is {attention.kv_cache_dtype}")


def _rotations(decoder: Any, max_model_len: int) -> torch.Tensor:
    """The model's own cosines and sines, whichever way it scales them."""
    if (shared := getattr(decoder, "rotary_emb", None)) is None:
        rotary: Any = decoder.layers[0].self_attn.rotary_emb
        plain = type(rotary).forward_native is RotaryEmbedding.forward_native
        same = all(layer.self_attn.rotary_emb is rotary for layer in decoder.layers)
        if not (plain and same and rotary.is_neox_style):
            raise NotCovered(f"its rotary embedding is a {type(rotary).__name__}")
        table: torch.Tensor = rotary.cos_sin_cache
        return table
    if "dynamic" in shared.rope_type:
        raise NotCovered("its rotary embedding changes with the length")
    # Transformers computes them in each pass, twice over for the two halves of a head.
    like = decoder.norm.weight
    positions = torch.arange(max_model_len + _SPARE_POSITIONS, device=like.device)
    return torch.cat([both[0].chunk(2, -1)[0] for both in shared(like, positions[None])], -1)
