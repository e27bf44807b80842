"""A target and its drafter: in fp32 for reference, and as checkpoints for the engine."""

import json

import torch
import transformers
from safetensors.torch import save_file

from tests.device.kit import awq, checks, experts, fp8, w8a8
from tests.device.kit.drafters import make_drafter
from tests.device.kit.targets import SPECIAL_TOKENS, make_target, make_tokenizer, round_weights


class Models:
    draft_tie_margin, _exported = checks.TIE_MARGIN, None

    def __init__(self, recipe, samples_drafts=False):
        self.recipe, self.samples_drafts = recipe, samples_drafts
        self.target = make_target(recipe)
        self.tie_margin = w8a8.TIE_MARGIN if recipe.w8a8 else checks.TIE_MARGIN
        self._checkpoint = self.target.state_dict()
        if recipe.w8a8 or recipe.fp8 or recipe.family == "qwen3_moe":
            self._checkpoint = experts.one_by_one(self._checkpoint)
        if recipe.w8a8:
            self._checkpoint = w8a8.quantise(self._checkpoint, w8a8.MIXED)
        if recipe.fp8:
            self._checkpoint = fp8.quantise(self._checkpoint, recipe.fp8)
            self.tie_margin = fp8.TIE_MARGIN
            fp8.round_activations(self.target, recipe.fp8)
        if recipe.awq:
            self._checkpoint = awq.quantise(self._checkpoint)
        if recipe.fp8_cache:
            fp8.round_cache(self.target)
        self.drafter = round_weights(make_drafter(self.target, recipe)) if recipe.drafter else None
        if recipe.fp8 and recipe.drafter == "mtp":  # It is part of the same checkpoint.
            changes, weights = self.drafter.export()
            self._exported = changes, fp8.quantise(experts.one_by_one(weights), recipe.fp8)
            self.draft_tie_margin = fp8.TIE_MARGIN
            fp8.round_activations(self.drafter.body, recipe.fp8)

    def forward(self, reply):
        """The target's logits [tokens, vocab], and its hidden states at every depth."""
        tokens, image = reply.sequence, reply.ask.image
        output = self.target(
            torch.tensor([tokens]),
            position_ids=image and _mrope_positions(len(tokens), image),
            output_hidden_states=True,
            use_cache=False,
        )
        return output.logits[0], [states[0] for states in output.hidden_states]

    def save(self, folder):
        """Write `folder`/target, and `folder`/head if the drafter is a model of its own."""
        settings, weights = _settings(self.target.config), self._checkpoint
        settings["architectures"] = [type(self.target).__name__]
        tokenizer = make_tokenizer()
        if self.recipe.multimodal:
            settings, weights = _add_vision(settings, weights, tokenizer, folder / "target")
        if self.recipe.w8a8:
            settings["quantization_config"] = w8a8.settings(w8a8.MIXED)
        if self.recipe.awq:
            settings["quantization_config"] = awq.SETTINGS
        if self.recipe.fp8:
            every = weights | self._exported[1] if self._exported else weights
            settings["quantization_config"] = fp8.settings(self.recipe.fp8, every)
        if self.drafter:
            changes, draft_weights = self._exported or self.drafter.export()
            if self.recipe.drafter == "mtp":
                settings, weights = settings | changes, weights | draft_weights
            else:
                changes = {"architectures": ["LlamaForCausalLM"]} | changes
                _write(
                    folder / "head", _settings(self.drafter.body.config) | changes, draft_weights
                )
        _write(folder / "target", settings, weights)
        tokenizer.save_pretrained(folder / "target")


def _mrope_positions(length, image):
    """[time, height and width, 1, tokens]. An image takes up as many positions as its side."""
    cells = torch.arange(image.side**2)
    inside = torch.stack([0 * cells, cells // image.side, cells % image.side])
    after = image.side + torch.arange(length - image.offset - len(cells))
    rest = image.offset + torch.cat([inside, after.expand(3, -1)], 1)
    return torch.cat([torch.arange(image.offset).expand(3, -1), rest], 1)[:, None]


def _settings(config):
    return json.loads(config.to_json_string(use_diff=False)) | {"dtype": "bfloat16"}


def _write(folder, settings, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings, indent=1))
    stored = {
        name: (weight.bfloat16() if weight.dtype == torch.float32 else weight).contiguous()
        for name, weight in weights.items()
    }
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})


def _add_vision(text_settings, text_weights, tokenizer, folder):
    """Wrap a Qwen3.5 language model as its makers publish it: behind a vision tower."""
    vision = transformers.AutoConfig.for_model(
        "qwen3_5_vision",
        depth=1,
        hidden_size=128,
        intermediate_size=128,
        num_heads=2,
        num_position_embeddings=16,
        out_hidden_size=text_settings["hidden_size"],
    )
    start, end, image, video, _ = tokenizer.convert_tokens_to_ids(list(SPECIAL_TOKENS))
    moe = "Moe" if experts.has_experts(text_settings["model_type"]) else ""
    settings = {
        "architectures": [f"Qwen3_5{moe}ForConditionalGeneration"],
        "model_type": text_settings["model_type"].removesuffix("_text"),
        "text_config": text_settings | {"architectures": None},
        "vision_config": _settings(vision) | {"deepstack_visual_indexes": []},
        "vision_start_token_id": start,
        "vision_end_token_id": end,
        "image_token_id": image,
        "video_token_id": video,
        "tie_word_embeddings": False,
    }
    weights = {
        name.replace("model.", "model.language_model.", 1): weight
        for name, weight in text_weights.items()
    }
    tower = transformers.models.qwen3_5.modeling_qwen3_5.Qwen3_5VisionModel(vision)
    weights |= tower.state_dict(prefix="model.visual.")

    patches = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    size = {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}
    common = patches | {"size": size, "processor_class": "Qwen3VLProcessor"}
    common |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    folder.mkdir(parents=True, exist_ok=True)
    for name, kind in (
        ("preprocessor", {"image_processor_type": "Qwen2VLImageProcessorFast"}),
        ("video_preprocessor", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ):
        (folder / f"{name}_config.json").write_text(json.dumps(common | kind))
    return settings, weights
