"""Tiny random models of further families. Transformers builds them and writes their checkpoints."""

import json
from copy import deepcopy
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.device.kit import checks, drafters, experts
from tests.device.kit.experts import CHOICES, EXPERTS
from tests.device.kit.records import Ask, Image, prompt
from tests.device.kit.targets import (
    LATER_LAYERS,
    LOGIT_SPREAD,
    SCORE_SPREAD,
    SPECIAL_TOKENS,
    VOCAB_SIZE,
    make_tokenizer,
    round_weights,
)

SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": VOCAB_SIZE - 1,
}
# Engine arguments.
SMALL = {
    "max_num_seqs": 2,
    "max_model_len": 96,
    "max_num_batched_tokens": 32,
    "compilation_config": {"prefill_cudagraph_capture_token_sizes": [32]},
}
ROUTED = {"num_local_experts": EXPERTS, "num_experts_per_tok": CHOICES}
# A Qwen-VL's head size follows from its hidden size.
MROPE = {"num_attention_heads": 2, "num_key_value_heads": 1}
TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
TOWER |= {"patch_size": 16, "out_hidden_size": SHAPE["hidden_size"]}
DEEP_STACK = TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}


def _mrope(**settings):
    return MROPE | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0} | settings}


class Family(NamedTuple):
    text: dict
    vision: dict | None = None


# Each has the settings by which the published models differ from a Llama.
FAMILIES = {
    "mistral": Family({"sliding_window": 8}),
    "mixtral": Family(ROUTED),
    "glm4": Family({}),
    "glm4_moe": Family(
        {"n_routed_experts": EXPERTS, "num_experts_per_tok": CHOICES, "n_group": 2}
        | {"moe_intermediate_size": 64, "first_k_dense_replace": 0, "routed_scaling_factor": 2.5}
        | {"attention_bias": True, "use_qk_norm": True, "num_nextn_predict_layers": 1}
    ),
    "gemma3_text": Family(
        {"head_dim": 256, "query_pre_attn_scalar": 168, "tie_word_embeddings": True}
        | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    ),
    "minimax_m2": Family(
        ROUTED | {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True}
    ),
    "qwen3_next": Family(
        experts.SETTINGS
        | {"head_dim": 256, "layer_types": ["full_attention", "linear_attention"]}
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
        | {"shared_expert_intermediate_size": 64}
    ),
    "qwen2_5_vl": Family(
        _mrope(mrope_section=[8, 12, 12]), TOWER | {"window_size": 64, "fullatt_block_indexes": [1]}
    ),
    "qwen3_vl": Family(_mrope(mrope_section=[12, 10, 10], mrope_interleaved=True), DEEP_STACK),
    "qwen3_vl_moe": Family(
        _mrope(mrope_section=[12, 10, 10], mrope_interleaved=True) | experts.SETTINGS, DEEP_STACK
    ),
}


def _config(name):
    text, vision = FAMILIES[name]
    if vision is None:
        return transformers.AutoConfig.for_model(name, **SHAPE | text)
    ids = make_tokenizer().convert_tokens_to_ids(list(SPECIAL_TOKENS))
    marks = ("vision_start", "vision_end", "image", "video")
    return transformers.AutoConfig.for_model(
        name,
        text_config=SHAPE | text,
        vision_config=vision,
        tie_word_embeddings=False,
        **{f"{mark}_token_id": id_ for mark, id_ in zip(marks, ids, strict=False)},
    )


@torch.no_grad()
def _fill(model):
    """As in `targets`, the first layer does most of the work, and attention is selective."""
    for name, weight in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):  # far enough apart to make no new ties
            weight.copy_(-2.0 * (torch.arange(EXPERTS) % 4 == 0))
        elif name.endswith("A_log"):
            weight.uniform_(-4, -2)
        elif weight.dim() == 1:
            weight += 0.2 * torch.randn_like(weight)
        else:
            inputs = weight.shape[-1] if ".experts." in name else weight[0].numel()
            weight.normal_(std=inputs**-0.5)
        if name.endswith(("q_proj.weight", "q_norm.weight")):
            weight *= SCORE_SPREAD
        if "layers.1." in name and any(part in name for part in ("o_proj", "down_proj")):
            weight *= LATER_LAYERS
    embeddings = model.get_input_embeddings().weight
    if model.lm_head.weight is not embeddings:
        embeddings.normal_()
        model.lm_head.weight *= LOGIT_SPREAD
    else:  # or each token would predict itself
        embeddings *= 0.1


@torch.no_grad()
def _keep_routers_from_ties(model):
    """See `experts`."""
    weights = model.state_dict()
    gates = [weight for name, weight in weights.items() if name.endswith("mlp.gate.weight")]
    if not gates:
        return
    for gate in gates:
        gate.zero_()[torch.randperm(EXPERTS), torch.arange(EXPERTS)] = 1.5
    levels = torch.linspace(-1.5, 1.5, EXPERTS)
    orders = torch.rand(VOCAB_SIZE, EXPERTS).argsort(1)
    model.get_input_embeddings().weight[:, :EXPERTS] = levels[orders]
    for name, weight in weights.items():
        if any(part in name for part in ("o_proj", "out_proj", "down_proj")):
            weight[..., :EXPERTS, :] = 0
        elif name.endswith("post_attention_layernorm.weight"):
            weight[:EXPERTS] = weight.mean()


class FamilyMTP(drafters.Drafter):
    """A copy of the target's first layer, which also reads a little of its hidden state."""

    def __init__(self, target):
        config = deepcopy(target.config)
        config.num_hidden_layers = 1
        super().__init__(target, config)
        self.layer.load_state_dict(target.model.layers[0].state_dict())
        self.body.norm.load_state_dict(target.model.norm.state_dict())
        self.mix = torch.nn.Linear(self.width, self.width, bias=False).requires_grad_(False)
        self.mix.weight.normal_(std=drafters.HIDDEN_SHARE / self.width**0.5)[:EXPERTS] = 0

    step = drafters.MTP.step

    def projection(self):
        return torch.cat([torch.eye(self.width), self.mix.weight], 1)


class Qwen3NextMTP(FamilyMTP):
    def export(self):
        zeros = torch.zeros(self.width)  # these norms scale by 1 + weight
        return experts.one_by_one(self.layer.state_dict(prefix="mtp.layers.0.")) | {
            "mtp.pre_fc_norm_embedding.weight": zeros,
            "mtp.pre_fc_norm_hidden.weight": zeros,
            "mtp.fc.weight": self.projection(),
            "mtp.norm.weight": self.body.norm.weight,
        }


class GlmMTP(FamilyMTP):
    def step(self, embeds, hidden, positions, mask):
        return super().step(embeds * (positions > 0)[:, None], hidden, positions, mask)

    def export(self):
        weights = experts.one_by_one(self.layer.state_dict()) | {
            "embed_tokens.weight": self.embed.weight,
            "enorm.weight": torch.ones(self.width),
            "hnorm.weight": torch.ones(self.width),
            "eh_proj.weight": self.projection(),
            "shared_head.norm.weight": self.body.norm.weight,
            "shared_head.head.weight": self.head.weight,
        }
        prefix = f"model.layers.{SHAPE['num_hidden_layers']}."
        return {prefix + name: weight for name, weight in weights.items()}


class FamilyModels:
    """What `models.Models` is to an engine, for a family that `FAMILIES` names."""

    tie_margin = draft_tie_margin = checks.TIE_MARGIN

    def __init__(self, recipe, samples_drafts=False):
        torch.manual_seed(0)
        self.samples_drafts, self._sees = samples_drafts, FAMILIES[recipe.family].vision is not None
        auto = (
            transformers.AutoModelForImageTextToText
            if self._sees
            else transformers.AutoModelForCausalLM
        )
        self.target = auto.from_config(_config(recipe.family), dtype=torch.float32).eval()
        _fill(self.target)
        _keep_routers_from_ties(self.target)
        round_weights(self.target)
        mtp = GlmMTP if recipe.family == "glm4_moe" else Qwen3NextMTP
        self.drafter = round_weights(mtp(self.target)) if recipe.drafter else None

    def forward(self, reply):
        tokens, inputs = torch.tensor([reply.sequence]), {}
        if image := reply.ask.image:
            pixels = torch.tensor(image.pixels, dtype=torch.uint8).numpy()
            inputs = self._image_processor(pixels, return_tensors="pt")
            inputs["mm_token_type_ids"] = (tokens == image.placeholder).int()
        output = self.target(tokens, **inputs, output_hidden_states=True, use_cache=False)
        return output.logits[0], [states[0] for states in output.hidden_states]

    def image_request(self, max_tokens, side=3):
        seeded = torch.Generator().manual_seed(0)
        pixels = torch.randint(256, (32 * side, 32 * side, 3), generator=seeded).tolist()
        start, end, placeholder, *_ = make_tokenizer().convert_tokens_to_ids(list(SPECIAL_TOKENS))
        before = [*prompt(3), start]
        image = Image(len(before), side, [], placeholder, pixels)
        return Ask([*before, *[placeholder] * side**2, end], max_tokens, image=image)

    def save(self, folder):
        folder /= "target"
        deepcopy(self.target).bfloat16().save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        weights = load_file(file := folder / "model.safetensors")
        if self.drafter:
            weights |= self.drafter.export()
        if self._sees:  # Qwen3-VL-MoE is published with each expert as [inputs, outputs]
            weights |= {name: w.mT for name, w in weights.items() if ".experts." in name}
        stored = {name: weight.bfloat16().contiguous() for name, weight in weights.items()}
        save_file({name: w.clone() for name, w in stored.items()}, file, {"format": "pt"})
        if self._sees:
            self._save_processors(folder)

    def _save_processors(self, folder):
        qwen3 = self.target.config.model_type.startswith("qwen3")
        common = {
            "patch_size": 16,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128},
            "processor_class": "Qwen3VLProcessor" if qwen3 else "Qwen2_5_VLProcessor",
        }
        video = "Qwen3VLVideoProcessor" if qwen3 else "Qwen2VLVideoProcessor"
        for name, kind in (
            ("preprocessor", {"image_processor_type": "Qwen2VLImageProcessorFast"}),
            ("video_preprocessor", {"video_processor_type": video}),
        ):
            (folder / f"{name}_config.json").write_text(json.dumps(common | kind))
        self._image_processor = transformers.AutoImageProcessor.from_pretrained(folder)
