"""Tiny random targets whose next token depends on the context.

The first layer does most of the work and the others add a little. A drafter that copies the
first layer is therefore right often, but not always.
"""

from dataclasses import dataclass
from itertools import product

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.device.kit import experts

VOCAB_SIZE = 512
SPECIAL_TOKENS = (
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    "<|endoftext|>",
)
LOGIT_SPREAD = 2.5
SCORE_SPREAD = 2.0  # of attention scores: a few tokens of the context get most of the weight
OWN_SCORE = 6.0  # of every other head for its own token, so the last length always matters
LATER_LAYERS = 0.3


@dataclass(frozen=True)
class Recipe:
    family: str  # a Transformers model type
    drafter: str | None = None  # vLLM's name for the method
    heads: int = 2
    kv_heads: int = 1
    head_size: int = 128
    hidden_size: int = 128
    draft_heads: int | None = None  # query and KV heads of the drafter, if not the target's
    window: int | None = None  # of the second layer
    multimodal: bool = False
    # Of Qwen3.5: the real model's layer ratio and head size, and a quarter of its heads.
    recurrent_layers: int = 3
    recurrent_heads: tuple[int, int] = (4, 8)  # for keys and for values
    recurrent_head_size: int = 128
    w8a8: bool = False  # the target's checkpoint
    fp8: str | None = None  # its scales: "block", "channel" or "static"
    fp8_cache: bool = False
    awq: bool = False


def target_config(recipe, **changes):
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": recipe.hidden_size,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": recipe.heads,
        "num_key_value_heads": recipe.kv_heads,
        "head_dim": recipe.head_size,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": VOCAB_SIZE - 1,
    }
    if recipe.window:
        settings |= {
            "use_sliding_window": True,
            "sliding_window": recipe.window,
            "layer_types": ["full_attention", "sliding_attention"],
        }
    if experts.has_experts(recipe.family):
        settings |= experts.SETTINGS
    if recipe.family == "qwen3_5_moe_text":
        settings["shared_expert_intermediate_size"] = 128
    if recipe.family.startswith("qwen3_5"):
        settings |= {
            "num_hidden_layers": 1 + recipe.recurrent_layers,
            "layer_types": ["full_attention", *["linear_attention"] * recipe.recurrent_layers],
            "linear_num_key_heads": recipe.recurrent_heads[0],
            "linear_num_value_heads": recipe.recurrent_heads[1],
            "linear_key_head_dim": recipe.recurrent_head_size,
            "linear_value_head_dim": recipe.recurrent_head_size,
            "mamba_ssm_dtype": "float32",
            "mtp_num_hidden_layers": 1,
            "attn_output_gate": True,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10000.0,
                "partial_rotary_factor": 0.25,
                "mrope_section": [11, 11, 10],
                "mrope_interleaved": True,
            },
        }
    return transformers.AutoConfig.for_model(recipe.family, **settings | changes)


@torch.no_grad()
def make_target(recipe):
    """The fp32 model. Its weights are exact in bf16, so that both sides hold the same ones."""
    torch.manual_seed(0)
    config = target_config(recipe)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv1d):
            module.weight.normal_(std=module.weight[0].numel() ** -0.5)
            if module.bias is not None:
                module.bias.normal_(std=0.1)
    # Rows that are already normalised, because an EAGLE head skips its first norm.
    embeddings = model.model.embed_tokens.weight.normal_()
    embeddings /= embeddings.square().mean(1, keepdim=True).sqrt()
    model.lm_head.weight *= LOGIT_SPREAD

    later = LATER_LAYERS / (config.num_hidden_layers - 1) ** 0.5
    for index, layer in enumerate(model.model.layers):
        strength = later if index else 1.0
        if experts.has_experts(recipe.family):
            experts.fill_experts(layer.mlp, strength)
        else:
            layer.mlp.down_proj.weight *= 0.5 * strength
        if hasattr(layer, "self_attn"):
            _focus(layer.self_attn, recipe)
            layer.self_attn.o_proj.weight *= 1.5 * strength
        else:
            layer.linear_attn.A_log.uniform_(-4, -2)  # remember for 10 to 50 tokens
            layer.linear_attn.dt_bias.zero_()
            layer.linear_attn.out_proj.weight *= 1.5 * strength
    if experts.has_experts(recipe.family):
        experts.reserve_router_channels(model)
    return round_weights(model)


def round_weights(model):
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    return model.requires_grad_(False)


def _focus(attention, recipe):
    size = recipe.head_size
    # Qwen3.5 has a gate after each head's query: [heads, size or 2 * size, hidden].
    rows = attention.q_proj.weight.unflatten(0, (recipe.heads, -1))
    queries = rows[:, :size]
    keys = attention.k_proj.weight.unflatten(0, (recipe.kv_heads, size))
    queries *= SCORE_SPREAD
    queries[::2] += OWN_SCORE / size**0.5 * keys.repeat_interleave(len(rows) // len(keys), 0)[::2]
    if hasattr(attention, "q_norm"):
        attention.q_norm.weight += SCORE_SPREAD - 1
    if rows.shape[1] > size:
        attention.o_proj.weight *= 2  # the gate is half shut on average


def make_tokenizer():
    """Bytes, then pairs. Some pairs span a boundary of JSON's grammar."""
    pairs = [*product('"', ":,}"), *product(":,{", '"'), *product("abcdefghijklmnop", repeat=2)]
    pairs = pairs[: VOCAB_SIZE - 256 - len(SPECIAL_TOKENS)]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in pairs]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL_TOKENS[-1]
    )
