"""Checkpoints whose headers are real and whose tensors are holes in a sparse file."""

import json
from math import prod

import torch
from safetensors.torch import save_file

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "dtype": "bfloat16",
}
LAYER = {
    **{f"self_attn.{name}_proj.weight": (128, 128) for name in "qkvo"},
    **{f"mlp.{name}_proj.weight": (256, 128) for name in ("gate", "up")},
    "mlp.down_proj.weight": (128, 256),
    "post_attention_layernorm.weight": (128,),
}
ONE_LAYER = LLAMA | {"num_hidden_layers": 1}
EAGLE = ONE_LAYER, {f"layers.0.{n}": s for n, s in LAYER.items()} | {"fc.weight": (128, 256)}
EAGLE3 = (
    ONE_LAYER | {"draft_vocab_size": 64},
    {f"midlayer.{name}": shape for name, shape in LAYER.items()}
    | {f"midlayer.self_attn.{name}_proj.weight": (128, 256) for name in "qkv"}
    | {f"{n}.weight": (128,) for n in ("midlayer.hidden_norm", "midlayer.input_layernorm", "norm")}
    | {"fc.weight": (128, 384), "lm_head.weight": (64, 128), "d2t": torch.arange(64)},
)
BLOCK = {"model_type": "qwen3", "num_target_layers": 8, "block_size": 8}
DFLASH = (
    ONE_LAYER
    | BLOCK
    | {"architectures": ["DFlashDraftModel"]}
    | {"dflash_config": {"mask_token_id": 5, "target_layer_ids": [1, 4]}},
    EAGLE[1]
    | {f"layers.0.self_attn.{name}_norm.weight": (64,) for name in "qk"}
    | {f"{n}.weight": (128,) for n in ("hidden_norm", "layers.0.input_layernorm", "norm")},
)
DSPARK = (
    ONE_LAYER
    | BLOCK
    | {"architectures": ["Qwen3DSparkModel"], "mask_token_id": 5, "target_layer_ids": [1, 4]}
    | {"markov_rank": 8, "markov_head_type": "vanilla"},
    DFLASH[1] | {f"markov_head.markov_w{n}.weight": (512, 8) for n in (1, 2)},
)
SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4}
DFLASH2 = (
    DFLASH[0]
    | {"architectures": ["DFlash2DraftModel"]}
    | {"dflash_config": DFLASH[0]["dflash_config"] | SELECTOR},
    DFLASH[1]
    | {f"layers.0.{n}_conv.base_kernel": (2, 2, 128) for n in ("attention", "mlp")}
    | {f"layers.0.{n}_conv.kernel_projection.weight": (32, 128) for n in ("attention", "mlp")}
    | {f"candidate_selector.{n}_codebook": (512, 8) for n in ("predecessor", "successor")}
    | {"candidate_selector.hidden_projection.weight": (8, 128)},
)
TAPS = "eagle_aux_hidden_state_layer_ids"
QWEN_9B = LLAMA | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "max_position_embeddings": 32768,
}
QWEN_9B_TENSORS = {"model.weight": (8_950_000_000,), "mtp.fc.weight": (243_000_000,)}


def cached_repository(cache, name):
    """The folder in which the Hub's library looks for this model."""
    repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    return repository / "snapshots" / commit


def write(folder, config, tensors=()):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    header, end = {}, 0
    for name, shape in dict(tensors).items():
        start, end = end, end + 2 * prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    if header:
        text = json.dumps(header | {"__metadata__": {"format": "pt"}}).encode()
        with (folder / "model.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
    return folder


def save(folder, kind, config=(), tensors=(), pickle=False):
    write(folder, kind[0] | dict(config))
    weights = {
        name: torch.zeros(shape) if isinstance(shape, tuple) else shape
        for name, shape in (kind[1] | dict(tensors)).items()
        if shape is not None
    }
    if pickle:
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        save_file(weights, folder / "model.safetensors")
    return folder


def as_speculators(folder, verifier="a/b", **keys):
    layer = json.loads((folder / "config.json").read_text())
    proposals = {"proposal_methods": [{"speculative_tokens": 3}]}
    config = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "draft_vocab_size": layer["draft_vocab_size"],
        "transformer_layer_config": layer | {"hidden_act": "silu", "rms_norm_eps": 1e-6},
        "speculators_config": proposals | {"verifier": {"name_or_path": verifier}},
    }
    return write(folder, config | keys)
