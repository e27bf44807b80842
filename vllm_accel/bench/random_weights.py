"""Random weights that give ordinary activations, and so do a real model's work."""

import re
import shutil
from collections import defaultdict, deque
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from vllm_accel.bench.memory import SHARED_COPIES, SHARED_FROM_BYTES
from vllm_accel.bench.suites import read_config

# A layer's output is small beside the residual stream, as in a trained model.
_OUTPUT_GAIN = 0.05
_OUTPUT_WEIGHT = re.compile(r"(o_proj|out_proj|down_proj)\.weight$|\.w2_weight$")
# With this static scale, FP8 reaches activations of up to 18.
_INPUT_SCALE = 0.04


def sharing_large_weights() -> RemovableHandle:
    """Inside this, a new module's large weight takes the memory of an earlier one of its kind."""
    copies: dict[object, deque[torch.Tensor]] = defaultdict(lambda: deque(maxlen=SHARED_COPIES))

    def share(module: torch.nn.Module, name: str, weight: torch.nn.Parameter) -> None:
        if weight.nbytes >= SHARED_FROM_BYTES and not weight.is_meta:
            latest = copies[type(module), name, weight.shape, weight.dtype]
            if len(latest) == SHARED_COPIES:
                weight.data = latest[0]
            latest.append(weight.data)

    return register_module_parameter_registration_hook(share)


@torch.no_grad()
def rescale_dummy_weights(model: torch.nn.Module, is_tied: bool) -> None:
    """Give FP8 products a gain of 1, and make each token choose experts of its own.

    vLLM's dummy loader gives FP8 weights signed scales and a gain of about 3, beside a tiny
    embedding. Attention then makes a request's tokens alike, and all of them take the same experts.
    """
    for index, (path, module) in enumerate(model.named_modules()):
        parameters = dict(module.named_parameters(recurse=False))
        kind = path.rpartition(".")[2]
        for name, weight in parameters.items():
            if not weight.is_floating_point():
                continue
            scale = parameters.get(f"{name}_scale_inv", parameters.get(f"{name}_scale"))
            generator = torch.Generator(weight.device).manual_seed(index)
            if weight.itemsize == 1:
                if scale is not None and scale.itemsize > 1:
                    gain = _OUTPUT_GAIN if _OUTPUT_WEIGHT.search(f"{path}.{name}") else 1.0
                    inputs = getattr(module, "input_size", weight.shape[-1])
                    scale.fill_(gain / (weight[0].float().square().mean() * inputs).sqrt())
            elif name.endswith("input_scale"):
                weight.fill_(_INPUT_SCALE)
            elif name == "weight" and kind in ("gate", "router"):
                weight.normal_(std=weight.shape[-1] ** -0.5, generator=generator)
            # Through a tied LM head, a large embedding would make every token repeat itself.
            elif name == "weight" and kind == "embed_tokens" and not is_tied:
                weight.normal_(generator=generator)


def write_random_drafter(shape: Path, folder: Path) -> None:
    """Write an EAGLE-3 checkpoint for `shape`'s config. It shares the target's embedding."""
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
        # With a gain of 1 the state moves at each step, so a chain is not one token repeated.
        matrix, bound = torch.empty(size, dtype=torch.bfloat16), (3 / size[1]) ** 0.5
        weights[f"{name}.weight"] = matrix.uniform_(-bound, bound, generator=generator)
    for name in ("norm", *(f"midlayer.{norm}" for norm in norms)):
        weights[f"{name}.weight"] = torch.ones(hidden, dtype=torch.bfloat16)
    if draft_vocab != vocab:
        # Draft token i is target token i + d2t[i].
        targets = torch.randperm(vocab, generator=generator)[:draft_vocab].sort().values
        weights["d2t"] = targets - torch.arange(draft_vocab)

    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(shape / "config.json", folder / "config.json")
    save_file(weights, folder / "model.safetensors")
