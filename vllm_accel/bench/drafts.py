"""Writes an EAGLE-3 drafter with random weights."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from vllm_accel.bench.suites import read_config


def write_random_drafter(shape: Path, folder: Path) -> None:
    """Fill `folder` with a checkpoint for `shape`'s config. It shares the target's embedding."""
    c = read_config(str(shape))
    hidden, mlp, vocab = c["hidden_size"], c["intermediate_size"], c["vocab_size"]
    head_dim = c.get("head_dim") or hidden // c["num_attention_heads"]
    queries, keys = c["num_attention_heads"] * head_dim, c["num_key_value_heads"] * head_dim
    draft_vocab = c.get("draft_vocab_size") or vocab
    matrices = {
        # The target's hidden states come from three layers.
        "fc": (hidden, 3 * (c.get("target_hidden_size") or hidden)),
        # Attention reads the embedding and the hidden state side by side.
        "midlayer.self_attn.q_proj": (queries, 2 * hidden),
        "midlayer.self_attn.k_proj": (keys, 2 * hidden),
        "midlayer.self_attn.v_proj": (keys, 2 * hidden),
        "midlayer.self_attn.o_proj": (hidden, queries),
        "midlayer.mlp.gate_proj": (mlp, hidden),
        "midlayer.mlp.up_proj": (mlp, hidden),
        "midlayer.mlp.down_proj": (hidden, mlp),
        "lm_head": (draft_vocab, hidden),
    }
    norms = ["hidden_norm", "input_layernorm", "post_attention_layernorm"]

    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, size in matrices.items():
        matrix = torch.empty(size, dtype=torch.bfloat16)
        weights[f"{name}.weight"] = matrix.uniform_(-0.02, 0.02, generator=generator)
    for name in ("norm", *(f"midlayer.{norm}" for norm in norms)):
        weights[f"{name}.weight"] = torch.ones(hidden, dtype=torch.bfloat16)
    if draft_vocab != vocab:
        # Draft token i is target token i + d2t[i].
        targets = torch.randperm(vocab, generator=generator)[:draft_vocab].sort().values
        weights["d2t"] = targets - torch.arange(draft_vocab)

    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(shape / "config.json", folder / "config.json")
    save_file(weights, folder / "model.safetensors")
