"""Embeds a small Llama model, or its EAGLE drafter, in the shape of an 8B one.

The result computes the small model's function at the large one's cost. So it writes real text,
has real acceptance, and can be judged by the small model in fp32. Every added weight is random
but multiplies a zero. The vocabulary and the head size stay.
"""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from vllm_accel.bench.memory import Config
from vllm_accel.bench.suites import read_config
from vllm_accel.errors import AccelError

_SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model")


def write_widened(source: str, wide: Config, folder: Path, device: str) -> None:
    """Write the checkpoint `source` to `folder`, in the shape that `wide` gives."""
    from huggingface_hub import snapshot_download

    small_folder = Path(source)
    if not small_folder.is_dir():
        patterns = ["*.safetensors", *_SMALL_FILES]
        small_folder = Path(snapshot_download(source, allow_patterns=patterns))
    small = read_config(str(small_folder))
    weights: dict[str, torch.Tensor] = {}
    for path in small_folder.glob("*.safetensors"):
        weights |= load_file(path)
    if not weights or any(name.endswith(".bias") for name in weights):
        raise AccelError(
            f"{source} cannot be widened: that takes safetensors files with no biases. Run it as "
            "the suite `pair`."
        )
    if "fc.weight" not in weights:  # An EAGLE drafter borrows the target's LM head.
        weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    first_layer = {name: weight for name, weight in weights.items() if ".layers.0." in name}
    for layer in range(small["num_hidden_layers"], wide["num_hidden_layers"]):
        for name, weight in first_layer.items():
            weights[name.replace(".0.", f".{layer}.")] = torch.zeros_like(weight)

    folder.mkdir(parents=True, exist_ok=True)
    for path in (path for pattern in _SMALL_FILES for path in small_folder.glob(pattern)):
        if not path.name.endswith(".index.json"):
            shutil.copyfile(path, folder / path.name)
    (folder / "config.json").write_text(json.dumps(wide))
    widened = {name: _widen(name, weight, small, wide, device) for name, weight in weights.items()}
    save_file(widened, folder / "model.safetensors", metadata={"format": "pt"})


def _widen(
    name: str, weight: torch.Tensor, small: Config, wide: Config, device: str
) -> torch.Tensor:
    width, hidden, head_dim = small["hidden_size"], wide["hidden_size"], wide["head_dim"]
    if weight.dim() == 1:  # A norm's mean now runs over zeros too.
        return pad(weight * (width / hidden) ** 0.5, (0, hidden - width), value=1)
    if "embed_tokens" in name:
        return pad(weight, (0, hidden - width))

    # An axis is its new length, and the places of the small model's values along it.
    heads, kv_heads = small["num_attention_heads"], small["num_key_value_heads"]
    group, wide_group = (
        heads // kv_heads,
        wide["num_attention_heads"] // wide["num_key_value_heads"],
    )
    head_places = torch.arange(heads) // group * wide_group + torch.arange(heads) % group
    queries = hidden, (head_places[:, None] * head_dim + torch.arange(head_dim)).flatten()
    keys = hidden // wide_group, torch.arange(kv_heads * head_dim)
    residual = hidden, torch.arange(width)
    mlp = wide["intermediate_size"], torch.arange(small["intermediate_size"])
    vocab = small["vocab_size"], torch.arange(small["vocab_size"])
    two_residuals = 2 * hidden, torch.cat([torch.arange(width), hidden + torch.arange(width)])
    (num_rows, rows), (num_columns, columns) = {
        "q_proj": (queries, residual),
        "k_proj": (keys, residual),
        "v_proj": (keys, residual),
        "o_proj": (residual, queries),
        "gate_proj": (mlp, residual),
        "up_proj": (mlp, residual),
        "down_proj": (residual, mlp),
        "lm_head": (vocab, residual),
        "fc": (residual, two_residuals),
    }[name.split(".")[-2]]

    large = torch.empty(num_rows, num_columns, dtype=weight.dtype, device=device).normal_(std=0.02)
    large[:, columns] = 0
    if "o_proj" in name:  # An added query head of a real KV head gives real values.
        large[:, : kv_heads * wide_group * head_dim] = 0
    large[rows[:, None], columns] = weight.to(device)
    return large.cpu()
