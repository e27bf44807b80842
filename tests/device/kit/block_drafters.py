"""Eager fp32 DFlash and DSpark drafters for a Qwen3 target: their weights, and their judge.

The first layer copies the target's, so the anchor's row holds nearly the target's next token. The
second hands each row the first layer's output at its own position (DSpark) or at the one before
(DFlash, whose first draft comes from the row after the anchor).
"""

import copy

import torch
import transformers
from torch import nn
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

from tests.device.kit import checks
from tests.device.kit.lean import round_projections, rounded, two_stage_scores
from tests.device.kit.targets import VOCAB_SIZE, target_config

MASK_TOKEN, DEPTH, MAX_LEN = 500, 3, 512
HIDDEN_SHARE, MARKOV_SHARE, MARKOV_RANK = 0.12, 0.3, 128
# The second layer finds a position by this many of the fastest rotary frequencies.
FREQUENCIES, SHARPNESS, GAIN = 16, 2.0, 6.0


class BlockDrafter(nn.Module):
    def __init__(self, target, recipe):
        super().__init__()
        self.markov = recipe.drafter == "dspark"
        self.embed, self.head = target.model.embed_tokens, target.lm_head
        config = target_config(recipe, attention_bias=True)
        self.body = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
        width, size = recipe.hidden_size, recipe.head_size
        assert width == size
        first, second = self.body.layers
        first.load_state_dict(target.model.layers[0].state_dict(), strict=False)

        attention, back = second.self_attn, 0 if self.markov else 1
        angles = back * self.body.rotary_emb.inv_freq
        used = (torch.arange(size // 2) < FREQUENCIES).repeat(2)
        attention.q_proj.weight.zero_(), attention.k_proj.weight.zero_()
        query = torch.cat([torch.ones(size // 2), torch.zeros(size // 2)]) * used
        attention.q_proj.bias.copy_(query.repeat(recipe.heads))
        attention.k_proj.bias.copy_(torch.cat([angles.cos(), angles.sin()]) * used)
        attention.q_norm.weight.fill_(SHARPNESS), attention.k_norm.weight.fill_(SHARPNESS)
        attention.v_proj.weight.copy_(torch.eye(size))
        attention.o_proj.weight.zero_()[:, :size] = GAIN * torch.eye(size)

        self.fc = nn.Linear(2 * width, width, bias=False)
        noise = HIDDEN_SHARE * torch.randn(width, width) / width**0.5
        self.fc.weight.copy_(torch.cat([torch.eye(width), noise], 1))
        self.markov_w1 = nn.Parameter(torch.randn(VOCAB_SIZE, MARKOV_RANK))
        spread = MARKOV_SHARE * 2.5 / MARKOV_RANK**0.5
        self.markov_w2 = nn.Parameter(spread * torch.randn(VOCAB_SIZE, MARKOV_RANK))
        # The context's keys and values never come from a lean drafter's copies.
        self._query_layers = [first, second]
        self._lean_head, self._fc_weight = None, None

    def lean(self, device, blocks, ranks=1, head_dtype=torch.bfloat16):
        """The same drafter, rounded as the device rounds it. `blocks` lists the LM head's."""
        lean = copy.copy(self)
        lm_head = rounded(self.head.weight, device, dtype=head_dtype)
        lean._lean_head = lm_head, rounded(self.markov_w2, device), blocks
        lean._query_layers = copy.deepcopy(self._query_layers)
        round_projections(nn.ModuleList(lean._query_layers), device, ranks)
        return lean

    def with_narrow_context(self, device):
        """For a request whose passes are all narrow enough for the lean copy of `fc`.

        One int8 scale for a row blurs this `fc`'s small entries. A GPU's second codes keep them.
        """
        narrow = copy.copy(self)
        if device.kind == "npu":
            narrow._fc_weight = rounded(self.fc.weight, device)
        return narrow

    def export(self):
        weights = {
            name: weight
            for name, weight in self.body.state_dict().items()
            if "embed_tokens" not in name
        }
        weights |= {"fc.weight": self.fc.weight, "hidden_norm.weight": self.body.norm.weight + 0}
        # An id names the layer whose output is tapped, so -1 is the embeddings.
        taps = {"mask_token_id": MASK_TOKEN, "target_layer_ids": [-1, 0]}
        if not self.markov:
            settings = {"architectures": ["DFlashDraftModel"], "dflash_config": taps}
            return settings | {"block_size": DEPTH + 1}, weights
        weights["markov_head.markov_w1.weight"] = self.markov_w1
        weights["markov_head.markov_w2.weight"] = self.markov_w2
        settings = {"architectures": ["Qwen3DSparkModel"], "markov_rank": MARKOV_RANK}
        return settings | taps | {"block_size": DEPTH}, weights

    def _heads(self, attention, name, states, positions):
        """[heads, tokens, head_size], rotated unless they are values."""
        heads = getattr(attention, f"{name}_proj")(states).unflatten(1, (-1, attention.head_dim))
        if name == "v":
            return heads.transpose(0, 1)
        heads = getattr(attention, f"{name}_norm")(heads).transpose(0, 1)[None]
        rotated, _ = apply_rotary_pos_emb(
            heads, heads, *self.body.rotary_emb(heads, positions[None])
        )
        return rotated[0]

    def _block_logits(self, context, anchor, drafts, depth):
        """Every row of the block sees the whole context and the whole block."""
        ids = torch.tensor([anchor] + [MASK_TOKEN] * (depth - self.markov))
        before, inside = torch.arange(len(context) + len(ids)).split([len(context), len(ids)])
        hidden = self.embed(ids)
        for full, layer in zip(self.body.layers, self._query_layers, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(hidden)
            keys, values = (
                torch.cat(
                    [
                        self._heads(full.self_attn, name, context, before),
                        self._heads(attention, name, normed, inside),
                    ],
                    1,
                )
                for name in "kv"
            )
            scores = self._heads(attention, "q", normed, inside) @ keys.mT * attention.scaling
            hidden = hidden + attention.o_proj(
                (scores.softmax(-1) @ values).transpose(0, 1).flatten(1)
            )
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        hidden = self.body.norm(hidden)[-depth:][: len(drafts)]
        return self._scores(hidden, self.markov * self.markov_w1[[anchor, *drafts[:-1]]])

    def _scores(self, hidden, embeds):
        exact = hidden @ self.head.weight.T + embeds @ self.markov_w2.T
        if self._lean_head is None:
            return exact
        lm_head, markov_w2, blocks = self._lean_head
        approx = hidden @ lm_head.T + embeds @ markov_w2.T
        margin = checks.TIE_MARGIN * exact.std(-1, keepdim=True)
        two_stage = two_stage_scores(exact, approx, blocks, margin)
        # A wide batch uses the original LM head, so either pick is right.
        return torch.maximum(*(x - x.amax(-1, keepdim=True) for x in (exact, two_stage)))

    def draft_logits(self, tokens, hidden_states, rounds):
        """[rounds, depth, vocab]: the logits behind each draft.

        A step that lowers the depth drafts a longer block than the next one verifies.
        """
        fc_weight = self.fc.weight if self._fc_weight is None else self._fc_weight
        context = self.body.norm(torch.cat(hidden_states[:2], -1) @ fc_weight.T)
        logits = []
        for round_ in rounds:
            known, drafts = round_.known, round_.drafts
            if known + DEPTH > MAX_LEN:  # vLLM folds the block's last positions into one
                logits.append(torch.eye(VOCAB_SIZE)[drafts])
                continue
            blocks = [
                self._block_logits(context[: known - 1], tokens[known - 1], drafts, depth)
                for depth in range(len(drafts), DEPTH + 1)
            ]
            losses = [(rows.amax(1) - rows[range(len(drafts)), drafts]).max() for rows in blocks]
            logits.append(blocks[losses.index(min(losses))])
        return nn.utils.rnn.pad_sequence(logits, batch_first=True)
