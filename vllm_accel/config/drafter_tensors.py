"""The tensors that vLLM's common drafter classes need, and those that they have a place for.

Their loaders leave a missing tensor uninitialised, and skip a stray bias. Building such a class
here would load a worker's modules into the front end, so tests/config/test_dialects.py
builds each, and holds these lists to what it loads.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Shape = tuple[int, ...]
Shapes = dict[str, Shape]
_EXPORT = "Check that its config.json belongs to these weights, or export it again."
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Build(NamedTuple):
    """What vLLM builds a drafter's model from."""

    config: Any  # its translated `hf_config`
    tapped_width: int | None  # of all the target's hidden states that `fc` combines
    is_qwen3: bool  # Its layers norm queries and keys, and have fewer biases than Llama's.

    @property
    def draft_vocab(self) -> int:
        return getattr(self.config, "draft_vocab_size", None) or self.config.vocab_size


@dataclass
class Layout:
    needed: Shapes
    optional: dict[str, Shape | None]  # None for a tensor that is not used


def eagle(build: Build) -> Layout:
    hidden, vocab = build.config.hidden_size, build.config.vocab_size
    needed = _layers(build, hidden, qkv_bias=getattr(build.config, "qkv_bias", _o_bias(build)))
    needed.pop("layers.0.input_layernorm.weight", None)
    needed["fc.weight"] = (hidden, 2 * hidden)
    return Layout(needed, {"embed_tokens.weight": (vocab, hidden), "fc.bias": (hidden,)})


def eagle3(build: Build) -> Layout:
    config, hidden = build.config, build.config.hidden_size
    # The first attention reads the embedding and the hidden state side by side.
    layout = _with_head(build, first_inputs=2 * hidden)
    layout.needed["layers.0.hidden_norm.weight"] = (hidden,)
    layout.optional |= {"fc.bias": (hidden,), "mask_hidden": None}
    for index in range(1, config.num_hidden_layers):
        layout.optional[f"layers.{index}.hidden_norm.weight"] = (hidden,)
    if width := build.tapped_width:
        nested = getattr(config, "eagle_config", None) or {}
        if nested.get("norm_before_fc", getattr(config, "norm_before_fc", False)):
            layout.needed["input_norm.weight"] = (width,)
        if getattr(config, "fc_norm", False):
            each = getattr(config, "target_hidden_size", hidden)
            layout.needed |= {f"fc_norm.{tap}.weight": (each,) for tap in range(width // each)}
    return layout


def dflash(build: Build) -> Layout:
    config, hidden = build.config, build.config.hidden_size
    layout = _with_head(build, first_inputs=hidden)
    layout.needed["hidden_norm.weight"] = (hidden,)
    for name in ("mask_embedding", "confidence_head.proj.weight", "confidence_head.proj.bias"):
        layout.optional[name] = None
    nested = getattr(config, "dflash_config", None) or {}
    if nested.get("attention_sink_bias", getattr(config, "add_swa_attention_sink_bias", False)):
        sinks: Shapes = {"self_attn.attention_sink_bias": (config.num_attention_heads,)}
        layout.optional |= _in_every_layer(config, sinks)
    return layout


def dspark(build: Build) -> Layout:
    config, layout = build.config, dflash(build)
    rank = config.markov_rank
    markov = {
        "markov_head.markov_w1.weight": (config.vocab_size, rank),
        "markov_head.markov_w2.weight": (build.draft_vocab, rank),
    }
    if rank:
        layout.needed |= markov
    if getattr(config, "enable_confidence_head", False):
        extra = rank if getattr(config, "confidence_head_with_markov", False) else 0
        layout.optional["confidence_head.proj.weight"] = (1, config.hidden_size + extra)
        layout.optional["confidence_head.proj.bias"] = (1,)
    return layout


def dflash2(build: Build) -> Layout:
    config, layout = build.config, dflash(build)
    hidden, nested = config.hidden_size, config.dflash_config
    kernel, groups = nested["conv_kernel_size"], hidden // nested["conv_group_size"]
    for conv in ("attention_conv", "mlp_conv"):
        shapes: Shapes = {
            f"{conv}.base_kernel": (2, kernel, hidden),
            f"{conv}.kernel_projection.weight": (2 * kernel * groups, hidden),
        }
        layout.needed |= _in_every_layer(config, shapes)
    rank = nested["selector_rank"]
    layout.needed |= {
        "candidate_selector.predecessor_codebook": (config.vocab_size, rank),
        "candidate_selector.successor_codebook": (config.vocab_size, rank),
        "candidate_selector.hidden_projection.weight": (rank, hidden),
    }
    return layout


def _with_head(build: Build, first_inputs: int) -> Layout:
    """What EAGLE-3 and the block drafters share. They may draft from a smaller vocabulary."""
    config, hidden = build.config, build.config.hidden_size
    needed = _layers(build, first_inputs, qkv_bias=getattr(config, "attention_bias", False))
    needed["norm.weight"] = (hidden,)
    layout = Layout(needed, {"embed_tokens.weight": (config.vocab_size, hidden), "t2d": None})
    if build.tapped_width:
        needed["fc.weight"] = (hidden, build.tapped_width)
    else:
        layout.optional["fc.weight"] = None
    head: Shapes = {"lm_head.weight": (build.draft_vocab, hidden), "d2t": (build.draft_vocab,)}
    if build.draft_vocab == config.vocab_size:
        layout.optional |= head
    else:
        needed |= head
    return layout


def _o_bias(build: Build) -> bool:
    llamas = not build.is_qwen3 and getattr(build.config, "bias", False)
    return bool(getattr(build.config, "attention_bias", False) or llamas)


def _layers(build: Build, first_inputs: int, qkv_bias: bool) -> Shapes:
    config = build.config
    hidden, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or hidden // heads
    queries = heads * head_size
    keys = (getattr(config, "num_key_value_heads", None) or heads) * head_size
    mlp_bias = not build.is_qwen3 and getattr(config, "mlp_bias", False)

    layer: Shapes = {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
    for name, rows, columns, has_bias in (
        ("self_attn.q_proj", queries, hidden, qkv_bias),
        ("self_attn.k_proj", keys, hidden, qkv_bias),
        ("self_attn.v_proj", keys, hidden, qkv_bias),
        ("self_attn.o_proj", hidden, queries, _o_bias(build)),
        ("mlp.gate_proj", inner, hidden, mlp_bias),
        ("mlp.up_proj", inner, hidden, mlp_bias),
        ("mlp.down_proj", hidden, inner, mlp_bias),
    ):
        layer[f"{name}.weight"] = (rows, columns)
        if has_bias:
            layer[f"{name}.bias"] = (rows,)
    if build.is_qwen3:
        layer |= {f"self_attn.{name}_norm.weight": (head_size,) for name in "qk"}
    shapes = _in_every_layer(config, layer)
    for name, rows in (("q", queries), ("k", keys), ("v", keys)):
        shapes[f"layers.0.self_attn.{name}_proj.weight"] = (rows, first_inputs)
    return shapes


def _in_every_layer(config: Any, shapes: Shapes) -> Shapes:
    layers = range(config.num_hidden_layers)
    return {f"layers.{index}.{name}": shape for index in layers for name, shape in shapes.items()}


def tensor_faults(layout: Layout, tensors: Mapping[str, Shape], quantised: bool) -> Iterator[str]:
    # vLLM computes the rotary table itself.
    found = {
        name.replace("midlayer.", "layers.0."): shape
        for name, shape in tensors.items()
        if "rotary_emb" not in name
    }
    needed = layout.needed
    for fused, parts in _FUSED.items():
        if any(fused in name for name in found):
            needed = {n: shape for n, shape in needed.items() if n.split(".")[-2:][0] not in parts}
            found = {name: shape for name, shape in found.items() if fused not in name}
    missing = [name for name in needed if name not in found]
    if quantised:  # Such a layer has tensors of other names and shapes.
        modules = {name.rpartition(".")[0] for name in found} - {""}
        missing = [name for name in missing if name.rpartition(".")[0] not in modules]
    if missing:
        yield f"its files lack {_some(missing)}. {_EXPORT}"
    if quantised:
        return
    places = layout.optional | needed
    for name, shape in places.items():
        if shape is not None and found.get(name, shape) != shape:
            why = "its config.json"
            if name == "fc.weight" and "norm.weight" in needed:
                why += " with the tapped layers"
            yield f"{name} is {list(found[name])}, and {why} implies {list(shape)}. {_EXPORT}"
    if strays := [name for name in found if name not in places]:
        yield f"vLLM has no place for {_some(strays)}. {_EXPORT}"


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
