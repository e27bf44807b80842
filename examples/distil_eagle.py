"""Distil an EAGLE drafter for a small Llama-style chat model, as for `smollm2-eagle`.

The target writes its own prompts and answers, so no data set is needed. The drafter learns the
target's next-token distribution over three chained draft steps. Use a GPU.

    python examples/distil_eagle.py sample HuggingFaceTB/SmolLM2-135M-Instruct chats.json
    python examples/distil_eagle.py train HuggingFaceTB/SmolLM2-135M-Instruct chats.json OUT_DIR
"""

import argparse
import json
import random
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PretrainedConfig

OPENINGS = (
    *("Write", "Write a Python function", "Write a short story", "Compose an email", "Imagine"),
    *("Explain", "What", "How", "Who", "Why", "When", "Describe", "Solve", "If", "A store"),
    *("List", "Compare", "Translate", "Summarize", "Implement", "Rewrite", "Given", "Can you", "I"),
)
STEPS, LENGTH = 3, 512
CHATS_VERSION = 1
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def check_target(target: str) -> None:
    """`Drafter` is a plain Llama layer, and gets a copy of the target's configuration."""
    config = AutoConfig.from_pretrained(target)
    if config.model_type != "llama":
        fault = f"is a {config.model_type} model"
    elif config.head_dim * config.num_attention_heads != config.hidden_size:
        fault = "has attention of another width than its hidden states"
    elif config.attention_bias or config.mlp_bias:
        fault = "has biases"
    elif config.rope_parameters["rope_type"] != "default":
        fault = "scales its rotary positions"
    else:
        return
    raise SystemExit(
        f"{target} {fault}, and this script trains only for plain Llama models. Use the "
        "speculators library: https://github.com/vllm-project/speculators"
    )


def sample(target: str, chats: Path, batch: int, rounds: int) -> None:
    """Have the target finish a question and answer it, `batch * rounds` times."""
    tokenizer = AutoTokenizer.from_pretrained(target, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(
        target, dtype=torch.bfloat16, use_kernels=False
    ).to(DEVICE)
    model.generation_config.eos_token_id = None  # Run on from the question into the answer.
    kept = []
    for _ in range(rounds):
        asks = [[{"role": "user", "content": random.choice(OPENINGS)}] for _ in range(batch)]
        texts = tokenizer.apply_chat_template(asks, tokenize=False, continue_final_message=True)
        seeds = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        rows = model.generate(
            **seeds, do_sample=True, temperature=0.75, top_k=0, max_new_tokens=420
        )
        paddings = (seeds.attention_mask == 0).sum(1).tolist()
        for row, padding in zip(rows.tolist(), paddings, strict=True):
            row = row[padding:]
            turn_ends = [i + 1 for i, token in enumerate(row) if token == tokenizer.eos_token_id]
            kept.append(row[: turn_ends[2]] if len(turn_ends) > 2 else row)
    chats.write_text(json.dumps({"version": CHATS_VERSION, "chats": kept}))


def linears(**shapes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


class Drafter(nn.Module):
    """One decoder layer, with the weight names that vLLM loads."""

    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__()
        self.heads, self.groups = config.num_attention_heads, config.num_key_value_heads
        self.theta = config.rope_parameters["rope_theta"]
        width, inner = config.hidden_size, config.intermediate_size
        kv = width // self.heads * self.groups
        layer = {
            "self_attn": linears(
                q_proj=(width, width), k_proj=(width, kv), v_proj=(width, kv), o_proj=(width, width)
            ),
            "mlp": linears(
                gate_proj=(width, inner), up_proj=(width, inner), down_proj=(inner, width)
            ),
            "post_attention_layernorm": nn.RMSNorm(width, config.rms_norm_eps),
        }
        self.layers = nn.ModuleList([nn.ModuleDict(layer)])
        self.fc = nn.Linear(2 * width, width, bias=False)

    def rotate(self, x: torch.Tensor, offset: int) -> torch.Tensor:
        half = x.shape[-1] // 2
        rates = self.theta ** (-torch.arange(half, device=x.device) / half)
        angles = (torch.arange(x.shape[-2], device=x.device) + offset)[:, None] * rates
        cos, sin, (a, b) = angles.cos(), angles.sin(), x.float().chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    def forward(self, embeds: torch.Tensor, hidden: torch.Tensor, cache: list) -> torch.Tensor:
        """One draft step at every position. Inputs and output are [batch, length, width]."""
        layer = self.layers[0]
        attn, mlp = layer.self_attn, layer.mlp
        hidden = self.fc(torch.cat([embeds, hidden], -1))
        q, k, v = (
            attn[f"{name}_proj"](hidden).unflatten(-1, (count, -1)).transpose(1, 2)
            for name, count in (("q", self.heads), ("k", self.groups), ("v", self.groups))
        )
        step = len(cache)
        cache.append((self.rotate(k, step), v))
        # A draft step sees the verified prefix and its own earlier draft steps.
        own = torch.eye(hidden.shape[1], dtype=torch.bool, device=hidden.device)
        mask = torch.cat([torch.ones_like(own).tril(), *[own] * step], 1)
        keys, values = (
            torch.cat(part, 2).repeat_interleave(self.heads // self.groups, 1)
            for part in zip(*cache, strict=True)
        )
        mixed = F.scaled_dot_product_attention(self.rotate(q, step), keys, values, mask)
        hidden = hidden + attn.o_proj(mixed.transpose(1, 2).flatten(2))
        x = layer.post_attention_layernorm(hidden.float())
        return hidden + mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))


def train(target: str, chats: Path, out: Path, seconds: float) -> None:
    """Fit a drafter to the sampled chats, and write it as a folder that vLLM loads."""
    saved = json.loads(chats.read_text())
    if saved["version"] != CHATS_VERSION:
        raise SystemExit(f"{chats} is from another version of this script; sample it again.")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(
        target, dtype=torch.bfloat16, use_kernels=False
    ).to(DEVICE)
    model.requires_grad_(False)
    flat = torch.tensor([token for chat in saved["chats"] for token in chat], device=DEVICE)
    starts = torch.tensor([0, *map(len, saved["chats"])]).cumsum(0)
    starts = starts[starts < len(flat) - LENGTH - STEPS].to(DEVICE)
    drafter = Drafter(model.config).to(DEVICE)
    optimizer = torch.optim.AdamW(drafter.parameters(), betas=(0.9, 0.95), weight_decay=0.05)
    begun, update = time.monotonic(), 0
    while (progress := (time.monotonic() - begun) / seconds) < 1:
        update += 1
        optimizer.param_groups[0]["lr"] = 3e-3 * min(update / 40, 1 - progress)
        rows = starts[torch.randint(len(starts), (16 if DEVICE == "cuda" else 1,))]
        ids = flat[rows[:, None] + torch.arange(LENGTH + STEPS, device=DEVICE)]
        embeds, *_, final = model.model(ids, output_hidden_states=True).hidden_states
        # A sharpened teacher favours the greedy token, which is what gets accepted.
        teacher = model.lm_head(final).float().mul(1.4).softmax(-1)
        with torch.autocast(DEVICE, torch.bfloat16):
            hidden, cache, loss = final[:, :LENGTH], [], 0.0
            for step in range(1, STEPS + 1):
                window = slice(step, step + LENGTH)
                hidden = drafter(embeds[:, window], hidden, cache)
                scores = model.lm_head(hidden).log_softmax(-1)
                loss -= 0.8**step * (teacher[:, window] * scores).sum(-1).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(drafter.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if update % 200 == 1:
            print(f"update {update}, {progress:.0%} done, loss {loss.item():.2f}", flush=True)

    out.mkdir(parents=True, exist_ok=True)
    weights = {name: w.to("cpu", torch.bfloat16) for name, w in drafter.state_dict().items()}
    save_file(weights, out / "layer.safetensors")
    settings = model.config.to_diff_dict() | {"num_hidden_layers": 1, "tie_word_embeddings": False}
    settings.pop("transformers.js_config", None)
    (out / "config.json").write_text(json.dumps(settings, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    sampler, trainer = (commands.add_parser(f.__name__, help=f.__doc__) for f in (sample, train))
    for command, function in ((sampler, sample), (trainer, train)):
        command.add_argument("target", help="a model's name or folder")
        command.add_argument("chats", type=Path, help="the file of sampled token ids")
        command.set_defaults(function=function)
    sampler.add_argument("--batch", type=int, default=2048)
    sampler.add_argument("--rounds", type=int, default=3)
    trainer.add_argument("out", type=Path, help="the drafter's folder")
    trainer.add_argument("--seconds", type=float, default=300)
    args = vars(parser.parse_args())
    check_target(args["target"])
    args.pop("function")(**args)


if __name__ == "__main__":
    main()
