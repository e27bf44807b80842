"""Estimates an engine's device memory from `config.json`, for a 16-bit cache."""

from dataclasses import dataclass
from math import ceil
from typing import Any

Config = dict[str, Any]

GIB = 2**30
_ELEMENT = 2
# The largest KV block of either device, in tokens.
_BLOCK = 128
# With --share-weights, layers take turns with this many copies of each weight of this size or more.
# A weight has then long left the L2 cache when it is read again.
SHARED_COPIES, SHARED_FROM_BYTES = 4, 32 << 20


@dataclass(frozen=True)
class Shape:
    """A target's dimensions. A drafter's layers are taken to be like its attention layers."""

    hidden: int
    # With experts, the width of those that one token takes.
    mlp: int
    vocab: int
    attention_layers: int
    kv_width: int
    max_positions: int
    weight_bytes: int
    has_experts: bool
    is_fp8: bool
    # Gated DeltaNet layers, with the elements of their two states.
    recurrent_layers: int = 0
    conv_width: int = 0
    conv_taps: int = 0
    state_elements: int = 0
    drafter_layers: int = 1

    @classmethod
    def of(cls, config: Config, to_fp8: bool = False, shared: bool = False) -> "Shape":
        """`to_fp8` says that vLLM quantises the weights as it loads them, each into a new one."""
        c = config.get("text_config", config)
        is_fp8 = to_fp8 or (config.get("quantization_config") or {}).get("quant_method") == "fp8"
        hidden, layers, heads = c["hidden_size"], c["num_hidden_layers"], c["num_attention_heads"]
        head_dim = c.get("head_dim") or hidden // heads
        kv_width = (c.get("num_key_value_heads") or heads) * head_dim
        experts = c.get("num_experts") or c.get("num_local_experts") or c.get("n_routed_experts")
        mlp = c.get("moe_intermediate_size") or c["intermediate_size"]

        attention_layers, recurrent, widths = layers, {}, 0
        if "linear_num_value_heads" in c:
            kinds = c.get("layer_types")
            interval = c.get("full_attention_interval", 4)
            attention_layers = kinds.count("full_attention") if kinds else layers // interval
            values = c["linear_num_value_heads"] * c["linear_value_head_dim"]
            keys = c["linear_num_key_heads"] * c["linear_key_head_dim"]
            recurrent = {
                "recurrent_layers": layers - attention_layers,
                "conv_width": 2 * keys + values,
                "conv_taps": c["linear_conv_kernel_dim"] - 1,
                "state_elements": values * c["linear_key_head_dim"],
            }
            widths += (layers - attention_layers) * (2 * keys + 3 * values)
        projections = 3 if c.get("attn_output_gate") else 2
        widths += attention_layers * (projections * heads * head_dim + 2 * kv_width)
        element, mlp_width = 1 if is_fp8 else _ELEMENT, mlp * (experts or 1)
        shares_mlp = shared and not to_fp8 and hidden * mlp_width * element >= SHARED_FROM_BYTES
        widths += (min(layers, SHARED_COPIES) if shares_mlp else layers) * 3 * mlp_width
        tables = c["vocab_size"] * (1 if c.get("tie_word_embeddings") else 2)
        return cls(
            hidden=hidden,
            mlp=mlp * (c.get("num_experts_per_tok") or 1),
            vocab=c["vocab_size"],
            attention_layers=attention_layers,
            kv_width=kv_width,
            max_positions=c.get("max_position_embeddings", 2**20),
            weight_bytes=hidden * (widths * element + tables * _ELEMENT),
            has_experts=bool(experts),
            is_fp8=is_fp8,
            **recurrent,
        )

    def cache_bytes(self, requests: int, tokens: int, max_model_len: int, depth: int) -> int:
        """A cache for `requests` of `tokens` each, and for one more of the greatest length."""
        layers = self.attention_layers + (self.drafter_layers if depth else 0)
        token_bytes = 2 * self.kv_width * _ELEMENT
        block, state_blocks = _BLOCK, 0
        if self.recurrent_layers:
            # vLLM grows the attention block until a page holds one state, and stacks the
            # recurrent layers in groups as large as the attention group.
            state = self.conv_width * (self.conv_taps + depth) * _ELEMENT + self.state_elements * 4
            block = 16 * ceil(state / token_bytes / 16)
            # A slot for each verified token, and one that the prefix cache may hold.
            state_blocks = ceil(self.recurrent_layers / layers) * (depth + 2)
        blocks = requests * (ceil(tokens / block) + state_blocks)
        blocks += ceil(max_model_len / block) + state_blocks + 1  # Block 0 is never handed out.
        return blocks * block * token_bytes * layers

    def engine_bytes(self, cache_bytes: int, requests: int, step_tokens: int, depth: int) -> int:
        """The most that the engine's processes hold at any time."""
        lm_head = self.vocab * self.hidden * _ELEMENT
        layer = self.hidden * (3 * self.mlp + 8 * self.hidden) * _ELEMENT
        # The drafter's LM head is a part of the vocabulary, or an 8-bit copy.
        drafter = self.drafter_layers * layer + lm_head // 2 if depth else 0
        # It is built with an embedding and an LM head, which are freed before the cache is made.
        temporary = 2 * lm_head if depth else 0
        activations = 4 * step_tokens * self.mlp * _ELEMENT
        logits = 3 * requests * (depth + 1) * self.vocab * 4
        context_and_graphs = 5 * GIB // 4 + min(self.weight_bytes // 16, GIB)
        working = activations + logits + context_and_graphs
        return self.weight_bytes + drafter + max(cache_bytes, temporary) + working

    def attention_scratch_bytes(self, graph_tokens: int) -> int:
        """Stock keeps a few buffers of 32 fp32 splits for the prompts that fit its graphs."""
        return 3 * graph_tokens * 32 * self.hidden * 4
