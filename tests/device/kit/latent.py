"""Tiny random models with latent attention, at the only attention sizes that the NPU takes."""

import json
import sys
from contextlib import contextmanager
from unittest.mock import patch

import torch
import transformers

from tests.device.kit import drafters, families, models
from tests.device.kit.experts import CHOICES, EXPERTS
from tests.device.kit.targets import SCORE_SPREAD, round_weights

HEADS, WIDTH = 2, families.SHAPE["hidden_size"]
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 128, "mscale": 1.0, "mscale_all_dim": 1.0}
SHAPE = families.SHAPE | {
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": CHOICES,
    "moe_intermediate_size": 64,
    "rope_parameters": YARN,
}
V3 = {"q_lora_rank": WIDTH, "first_k_dense_replace": 0, "routed_scaling_factor": 2.5}
V3 |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "topk_group": 1}
GLM = V3 | {"n_group": 1, "num_nextn_predict_layers": 1, "qk_nope_head_dim": 192, "v_head_dim": 256}
GLM["rope_parameters"] = {"rope_type": "default", "rope_theta": 10000.0}
# Far fewer keys than the prompts have. With few heads, many keys would tie at a score of zero.
INDEX = {"index_topk": 16, "index_n_heads": 32}
# These run in float16. There vLLM divides by this factor, but leaves an MTP layer's residual out.
INDEX["routed_scaling_factor"] = 1.0
# The settings in which the published models differ. V2 is the Lite one.
FAMILIES = {
    "deepseek_v2": {"q_lora_rank": None, "first_k_dense_replace": 1, "n_shared_experts": 2}
    | {"topk_method": "greedy", "n_group": 1, "topk_group": 1, "norm_topk_prob": False},
    "deepseek_v3": V3 | {"n_group": 2, "num_nextn_predict_layers": 1},
    "kimi_k2": V3 | {"n_group": 1, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0},
    "glm4_moe_lite": GLM
    | {"num_attention_heads": 3, "num_key_value_heads": 3, "mlp_layer_types": ["sparse"] * 2},
    "deepseek_v32": V3 | INDEX | {"n_group": 2, "num_nextn_predict_layers": 1},
    # The second layer has no indexer, and takes the first one's choice.
    "glm_moe_dsa": GLM
    | INDEX
    | {"indexer_rope_interleave": True, "index_topk_pattern": "FS"}
    | {"index_share_for_mtp_iteration": True},
}


@torch.no_grad()
def _focus(attention):
    """The first head prefers its own token, so that the last length always matters."""
    projection = getattr(attention, "q_proj", None)
    if projection is None:
        projection = attention.q_b_proj
        attention.q_a_proj.weight.copy_(torch.eye(WIDTH))
        projection.weight *= SCORE_SPREAD
    projection.weight *= 0.7  # YaRN raises the scale
    rotary = slice(attention.qk_nope_head_dim, attention.qk_head_dim)
    projection.weight[rotary] += 0.8 * attention.kv_a_proj_with_mqa.weight[512:]


class RandomEagle(drafters.Drafter):
    """A Llama layer with plain attention. It cannot copy a latent one, so few drafts pass."""

    def __init__(self, target):
        settings = families.SHAPE | {"num_hidden_layers": 1}
        super().__init__(target, transformers.AutoConfig.for_model("llama", **settings))
        self.body.norm = self.layer.input_layernorm = torch.nn.Identity()
        self.fc = torch.nn.Linear(2 * WIDTH, WIDTH, bias=False)
        for weight in (*self.layer.parameters(), self.fc.weight):
            if weight.dim() == 2:
                weight.data.normal_(std=weight.shape[1] ** -0.5)

    step, export = drafters.Eagle.step, drafters.LlamaDrafter.export


class SparseMTP(families.GlmMTP):
    """Transformers' indexer takes no mask but a causal one, so each round is run by itself."""

    def run_body(self, inputs, positions, mask):
        return self.body(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0]

    def draft_logits(self, tokens, hidden_states, rounds):
        logits = []
        for round_ in rounds:
            ids, hidden = tokens[1 : round_.known], hidden_states[-1][: round_.known - 1]
            logits.append([])
            for draft in round_.drafts:
                inputs = (self.embed(torch.tensor(ids)), hidden, torch.arange(len(ids)), None)
                scores, outputs = self.step(*inputs)
                if scores[-1].argmax() != draft:
                    with self._last_key_tie_falls_the_other_way():
                        rival = self.step(*inputs)
                    if rival[0][-1].argmax() == draft:
                        scores, outputs = rival
                logits[-1].append(scores[-1])
                ids, hidden = [*ids, draft], torch.cat([hidden, outputs[-1:]])
        return logits

    def _last_key_tie_falls_the_other_way(self):
        """The newest token takes the next key in place of its last, if float16 may swap the two."""
        module = sys.modules[type(self.layer.self_attn).__module__]
        select = module.select_indexer_tokens

        def select_the_rival(scores, mask, budget, **kwargs):
            row = scores[0, -1]
            if len(row) > budget:
                last, following = row.topk(budget + 1).indices[-2:]
                if row[last] - row[following] < 2 * torch.finfo(torch.float16).eps * row.std():
                    row[last] = row.min() - 1
            return select(scores, mask, budget, **kwargs)

        return patch.object(module, "select_indexer_tokens", select_the_rival)


class LatentModels(families.FamilyModels):
    changes = {}  # to the family's settings

    def __init__(self, recipe, samples_drafts=False):
        torch.manual_seed(0)
        self.recipe, self.samples_drafts, self._sees = recipe, samples_drafts, False
        kind = recipe.family.replace("kimi_k2", "deepseek_v3")
        settings = SHAPE | FAMILIES[recipe.family] | self.changes
        config = transformers.AutoConfig.for_model(kind, **settings)
        self.target = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        families._fill(self.target.eval())
        for name, bias in self.target.named_buffers():
            if name.endswith("e_score_correction_bias"):
                bias.zero_()  # or two groups of experts could tie exactly
        for layer in self.target.model.layers:
            _focus(layer.self_attn)
        families._keep_routers_from_ties(self.target)
        round_weights(self.target)
        mtp = SparseMTP if "index_topk" in settings else families.GlmMTP
        drafter = {"mtp": mtp, "eagle": RandomEagle}.get(recipe.drafter)
        self.drafter = drafter and round_weights(drafter(self.target))

    def save(self, folder):
        separate = self.recipe.drafter == "eagle"
        with patch.object(self, "drafter", None if separate else self.drafter):
            super().save(folder)
        file = folder / "target" / "config.json"
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {"model_type": self.recipe.family})
        )
        if separate:
            settings = models._settings(self.drafter.body.config)
            settings["architectures"] = ["LlamaForCausalLM"]
            models._write(folder / "head", settings, self.drafter.export()[1])


@contextmanager
def short_passes(host):
    """A prompt's pass expands 48 keys, so that a context of a few blocks is read in parts."""
    layers = host.runner.compilation_config.static_forward_context.values()
    impls = [layer.impl for layer in layers if hasattr(getattr(layer, "impl", None), "max_keys")]
    assert impls
    before = impls[0].max_keys
    for impl in impls:
        impl.max_keys = 48
    yield
    for impl in impls:
        impl.max_keys = before
