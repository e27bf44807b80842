"""Eager fp32 drafters on Transformers' layers: the source of the draft weights, and their judge.

Each copies its target's first layer, and mixes in a little of the target's hidden state. So a
draft depends on the drafter's own KV cache, its lengths and the hidden states that it is given.
"""

from dataclasses import replace

import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import pad, rms_norm

from tests.device.kit.block_drafters import BlockDrafter
from tests.device.kit.draft_model import DraftModel
from tests.device.kit.experts import EXPERTS, has_experts
from tests.device.kit.targets import VOCAB_SIZE, target_config

HIDDEN_SHARE = 0.12
# Shorter than any engine's context: vLLM has to extend the drafter's position table.
DRAFT_POSITIONS = 96


def _normalise(x):
    return rms_norm(x, x.shape[-1:], eps=1e-6)


def _noise(rows, columns):
    return torch.randn(rows, columns) / columns**0.5


def _linear(weight):
    layer = nn.Linear(*reversed(weight.shape), bias=False)
    layer.weight.data = weight.clone()
    return layer


class Drafter(nn.Module):
    def __init__(self, target, config):
        super().__init__()
        self.embed, self.head = target.model.embed_tokens, target.lm_head
        self.body = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
        self.width = config.hidden_size

    @property
    def layer(self):
        return self.body.layers[0]

    def features(self, hidden_states):
        """What the drafter gets from the target's hidden states at every depth."""
        return hidden_states[-1]

    def step(self, embeds, hidden, positions, mask):
        """Logits, and the hidden states for the next draft step."""
        raise NotImplementedError

    def run_body(self, inputs, positions, mask):
        return self.body(
            inputs_embeds=inputs[None],
            position_ids=positions[None],
            attention_mask=mask[None, None],
            use_cache=False,
        ).last_hidden_state[0]

    def draft_logits(self, tokens, hidden_states, rounds):
        """[rounds, k, vocab]: the logits behind each draft, given the drafts before it.

        All rounds run at once. Draft steps are appended to the verified tokens, and each sees
        the tokens that its round knew and its own round's earlier steps.
        """
        depth = max(len(round_.drafts) for round_ in rounds)
        drafts = torch.tensor([r.drafts + [0] * (depth - len(r.drafts)) for r in rounds])
        # The drafter pairs the hidden state at a position with the token after it.
        ids, hidden = torch.tensor(tokens[1:]), self.features(hidden_states)[:-1]
        positions = torch.arange(len(ids))
        rows = last = torch.tensor([round_.known - 2 for round_ in rounds])
        visible = positions[None] <= positions[:, None]
        logits = []
        for step in range(depth):
            mask = torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)
            scores, outputs = self.step(self.embed(ids), hidden, positions, mask)
            logits.append(scores[rows])
            hidden = torch.cat([hidden, outputs[rows]])
            new_rows = torch.cat([visible[rows], torch.eye(len(rows), dtype=torch.bool)], 1)
            visible = torch.cat([pad(visible, (0, len(rows))), new_rows])
            rows = len(ids) + torch.arange(len(rows))
            ids = torch.cat([ids, drafts[:, step]])
            positions = torch.cat([positions, last + step + 1])
        return torch.stack(logits, 1)


class LlamaDrafter(Drafter):
    """A Llama layer for a target of any family, with as many heads as the recipe says."""

    def __init__(self, target, recipe):
        heads, size = recipe.draft_heads, recipe.head_size
        shape = replace(recipe, family="llama", window=None)
        shape = replace(shape, heads=heads, kv_heads=heads) if heads else shape
        config = target_config(shape, num_hidden_layers=1, max_position_embeddings=DRAFT_POSITIONS)
        super().__init__(target, config)
        self.body.norm, self.layer.input_layernorm = nn.Identity(), nn.Identity()
        source = target.model.layers[0]
        if not has_experts(recipe.family):  # or else it keeps a faint MLP of its own
            self.layer.mlp.load_state_dict(source.mlp.state_dict())
        for name in "qkvo":
            weight = getattr(source.self_attn, f"{name}_proj").weight
            if heads:  # one KV head for each of the target's query heads, then idle heads
                weight = (weight.T if name == "o" else weight).unflatten(0, (-1, size))
                weight = weight.repeat_interleave(recipe.heads // len(weight), 0).flatten(0, 1)
                weight = pad(weight, (0, 0, 0, (heads - recipe.heads) * size))
                weight = weight.T if name == "o" else weight
            setattr(self.layer.self_attn, f"{name}_proj", _linear(weight))

    def export(self):
        """The config's changes and the weights, in vLLM's names."""
        return {}, self.layer.state_dict(prefix="layers.0.") | {"fc.weight": self.fc.weight}


class Eagle(LlamaDrafter):
    def __init__(self, target, recipe):
        super().__init__(target, recipe)
        width = self.width
        self.fc = _linear(torch.cat([torch.eye(width), HIDDEN_SHARE * _noise(width, width)], 1))

    def step(self, embeds, hidden, positions, mask):
        output = self.run_body(self.fc(torch.cat([embeds, hidden], -1)), positions, mask)
        return self.head(output), output


class TrainedEagle(Drafter):
    """An EAGLE head from a folder."""

    def __init__(self, target, folder):
        super().__init__(target, transformers.AutoConfig.from_pretrained(folder))
        self.body.norm, self.layer.input_layernorm = nn.Identity(), nn.Identity()
        weights = load_file(folder / "layer.safetensors")
        self.fc = _linear(weights.pop("fc.weight").float())
        self.layer.load_state_dict({k.removeprefix("layers.0."): w for k, w in weights.items()})

    step = Eagle.step


class Eagle3(LlamaDrafter):
    """Its residual holds no embedding, so spare heads attend to their own token and copy it."""

    TAPS = [0, 1]
    SHARE = 0.125  # exact in bf16

    def __init__(self, target, recipe):
        super().__init__(target, recipe)
        width, size, attention = self.width, recipe.head_size, self.layer.self_attn
        first = recipe.heads * size
        spare = -(-width // size) * size
        keys = _noise(spare, width) * (30 / size**0.5) ** 0.5
        attention.q_proj.weight[first : first + spare] = keys
        attention.k_proj.weight[first : first + spare] = keys
        attention.v_proj.weight[first : first + width] = torch.eye(width)
        attention.o_proj.weight[:, first : first + width] = torch.eye(width)
        for name in ("q_proj", "k_proj", "v_proj"):
            weight = getattr(attention, name).weight
            setattr(attention, name, _linear(pad(weight, (0, width))))
        self.fc = _linear(_noise(width, width * len(self.TAPS)))
        self.kept = torch.tensor([token for token in range(VOCAB_SIZE) if token % 16])

    def features(self, hidden_states):
        return self.fc(torch.cat([hidden_states[tap] for tap in self.TAPS], -1))

    def step(self, embeds, hidden, positions, mask):
        def join(_norm, _inputs, residual):
            return torch.cat([_normalise(embeds)[None], residual], -1)

        with self.layer.input_layernorm.register_forward_hook(join):
            output = self.run_body(self.SHARE * _normalise(hidden), positions, mask)
        known = torch.isin(torch.arange(VOCAB_SIZE), self.kept)
        return self.head(_normalise(output)).masked_fill(~known, -torch.inf), output

    def export(self):
        ones = torch.ones(self.width)
        settings = {
            "draft_vocab_size": len(self.kept),
            "norm_before_residual": True,
            "num_aux_hidden_states": len(self.TAPS),
            "eagle_aux_hidden_state_layer_ids": self.TAPS,
        }
        return settings, super().export()[1] | {
            "layers.0.input_layernorm.weight": ones,
            "layers.0.hidden_norm.weight": self.SHARE * ones,
            "norm.weight": ones,
            "lm_head.weight": self.head.weight[self.kept],
            "d2t": self.kept - torch.arange(len(self.kept)),
        }


class MTP(Drafter):
    """A layer of the target's own family, stored in the target's checkpoint."""

    def __init__(self, target, recipe):
        config = target_config(recipe, num_hidden_layers=1, layer_types=["full_attention"])
        super().__init__(target, config)
        self.layer.load_state_dict(target.model.layers[0].state_dict())
        self.mix = _linear(HIDDEN_SHARE * _noise(self.width, self.width))
        if has_experts(recipe.family):
            self.mix.weight[:EXPERTS] = 0  # the router's channels

    def step(self, embeds, hidden, positions, mask):
        output = self.run_body(_normalise(embeds) + self.mix(_normalise(hidden)), positions, mask)
        return self.head(output), output


class MiMoMTP(MTP):
    """MiMo is Qwen2 with an MTP layer."""

    def step(self, embeds, hidden, positions, mask):
        return super().step(embeds * (positions > 0)[:, None], hidden, positions, mask)

    def export(self):
        prefix = "model.mtp_layers.0."
        weights = self.layer.state_dict(prefix=prefix)
        for name in ("token", "hidden", "final"):
            weights[f"{prefix}{name}_layernorm.weight"] = torch.ones(self.width)
        weights[f"{prefix}input_proj.weight"] = torch.cat(
            [self.mix.weight, torch.eye(self.width)], 1
        )
        return {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}, weights


class Qwen35MTP(MTP):
    def export(self):
        weights = self.layer.state_dict(prefix="mtp.layers.0.")
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            weights[f"mtp.{name}.weight"] = torch.zeros(self.width)  # scales by 1 + weight
        weights["mtp.fc.weight"] = torch.cat([torch.eye(self.width), self.mix.weight], 1)
        return {}, weights


@torch.no_grad()
def make_drafter(target, recipe):
    mtp = Qwen35MTP if recipe.family.startswith("qwen3_5") else MiMoMTP
    blocks = dict.fromkeys(("dflash", "dspark"), BlockDrafter)
    kinds = {"eagle": Eagle, "eagle3": Eagle3, "mtp": mtp, "draft_model": DraftModel, **blocks}
    return kinds[recipe.drafter](target, recipe)
