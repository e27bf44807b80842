"""The tensors that vLLM's common drafter classes need, and those that they would drop.

Their loaders report neither: a missing tensor stays uninitialised, and a stray bias is skipped.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from vllm.config import ModelConfig
from vllm.model_executor.models import registry

from vllm_accel.config.weights import Weights

Shapes = dict[str, tuple[int, ...]]
_EXPORT = "Check that its config.json belongs to these weights, or export it again."
# An EAGLE-3 drafter that taps no layers may still carry an `fc`.
_OPTIONAL = ("embed_tokens.weight", "lm_head.weight", "d2t", "t2d", "fc.weight", "fc.bias")
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Layout(Enum):
    EAGLE = auto()
    EAGLE3 = auto()
    BLOCK = auto()  # DFlash, and DSpark with further tensors of its own


_LAYOUT_BY_MODULE = {
    "llama_eagle": Layout.EAGLE,
    "llama_eagle3": Layout.EAGLE3,
    "qwen3_eagle3": Layout.EAGLE3,
    "qwen3_dflash": Layout.BLOCK,
    "qwen3_dspark": Layout.BLOCK,
}


def _module(draft: ModelConfig) -> str:
    return registry._SPECULATIVE_DECODING_MODELS.get(draft.architecture, ("",))[0]


def layout_of(draft: ModelConfig) -> Layout | None:
    # This architecture shares a class with DFlash, but not the names in its files.
    return None if "Muse" in draft.architecture else _LAYOUT_BY_MODULE.get(_module(draft))


def tensor_faults(
    draft: ModelConfig, layout: Layout, weights: Weights, tapped_width: int | None
) -> Iterator[str]:
    """`tapped_width` is that of all the target's hidden states that `fc` combines."""
    config = draft.hf_config
    found = {n.replace("midlayer.", "layers.0."): t.shape for n, t in weights.tensors.items()}
    needed = _needed(config, layout, tapped_width, qk_norm=_module(draft).startswith("qwen3"))
    for fused, parts in _FUSED.items():
        if any(fused in name for name in found):
            needed = {n: shape for n, shape in needed.items() if n.split(".")[-2:][0] not in parts}
            found = {name: shape for name, shape in found.items() if fused not in name}
    # A quantised layer has tensors of other names and shapes.
    quantised = getattr(config, "quantization_config", None) is not None
    modules = {name.rpartition(".")[0] for name in found} - {""}
    missing = [
        name
        for name in needed
        if name not in found and not (quantised and name.rpartition(".")[0] in modules)
    ]
    if missing:
        yield f"its files lack {_some(missing)}. {_EXPORT}"
    if quantised:
        return
    for name, shape in needed.items():
        if found[name] != shape:
            why = "its config.json"
            if name == "fc.weight" and tapped_width:
                why += " with the tapped layers (eagle_aux_hidden_state_layer_ids)"
            yield f"{name} is {list(found[name])}, and {why} implies {list(shape)}. {_EXPORT}"
    if dropped := [name for name in found if name not in needed and _is_dropped(name, layout)]:
        yield f"vLLM has no place for {_some(dropped)}, and would draft without. {_EXPORT}"


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _is_dropped(name: str, layout: Layout) -> bool:
    """For a tensor that is not among those needed."""
    if layout is Layout.BLOCK:
        return name.endswith(("_proj.bias", "norm.bias", "fc.bias")) and "_head" not in name
    # vLLM computes the rotary table itself, and only EAGLE-3's first layer uses `hidden_norm`.
    unused = "rotary_emb" in name or (layout is Layout.EAGLE3 and ".hidden_norm." in name)
    return name not in _OPTIONAL and not unused


def _needed(config: Any, layout: Layout, tapped_width: int | None, qk_norm: bool) -> Shapes:
    hidden = config.hidden_size
    shapes: Shapes = {}
    for index in range(config.num_hidden_layers):
        layer = _layer(config, layout, index, qk_norm)
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    if layout is Layout.EAGLE:
        return shapes | {"fc.weight": (hidden, 2 * hidden)}

    shapes["norm.weight"] = (hidden,)
    shapes[("" if layout is Layout.BLOCK else "layers.0.") + "hidden_norm.weight"] = (hidden,)
    if tapped_width and getattr(config, "use_aux_hidden_state", True):
        shapes["fc.weight"] = (hidden, tapped_width)
    if tapped_width and layout is Layout.EAGLE3:
        nested = getattr(config, "eagle_config", None) or {}
        if nested.get("norm_before_fc", getattr(config, "norm_before_fc", False)):
            shapes["input_norm.weight"] = (tapped_width,)
        if getattr(config, "fc_norm", False):
            each = getattr(config, "target_hidden_size", None) or hidden
            shapes |= {f"fc_norm.{tap}.weight": (each,) for tap in range(tapped_width // each)}
    if (size := getattr(config, "draft_vocab_size", None)) and size != config.vocab_size:
        shapes |= {"lm_head.weight": (size, hidden), "d2t": (size,)}
    return shapes


def _layer(config: Any, layout: Layout, index: int, qk_norm: bool) -> Shapes:
    hidden, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or hidden // heads
    queries = heads * head_size
    keys = (getattr(config, "num_key_value_heads", None) or heads) * head_size
    # EAGLE-3's first attention reads the embedding and the hidden state side by side.
    inputs = 2 * hidden if layout is Layout.EAGLE3 and index == 0 else hidden
    attention_bias = getattr(config, "attention_bias", False)
    o_bias = attention_bias or (not qk_norm and getattr(config, "bias", False))
    qkv_bias = getattr(config, "qkv_bias", o_bias) if layout is Layout.EAGLE else attention_bias
    mlp_bias = not qk_norm and getattr(config, "mlp_bias", False)

    shapes: Shapes = {"post_attention_layernorm.weight": (hidden,)}
    for name, rows, columns, has_bias in (
        ("self_attn.q_proj", queries, inputs, qkv_bias),
        ("self_attn.k_proj", keys, inputs, qkv_bias),
        ("self_attn.v_proj", keys, inputs, qkv_bias),
        ("self_attn.o_proj", hidden, queries, o_bias),
        ("mlp.gate_proj", inner, hidden, mlp_bias),
        ("mlp.up_proj", inner, hidden, mlp_bias),
        ("mlp.down_proj", hidden, inner, mlp_bias),
    ):
        shapes[f"{name}.weight"] = (rows, columns)
        if has_bias:
            shapes[f"{name}.bias"] = (rows,)
    if index or layout is not Layout.EAGLE:
        shapes["input_layernorm.weight"] = (hidden,)
    if qk_norm:
        shapes |= {f"self_attn.{name}_norm.weight": (head_size,) for name in "qk"}
    return shapes
