"""Checkpoints whose headers are real and whose tensors are holes in a sparse file."""

import json
from math import prod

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
