"""Translates what each trainer writes into a drafter's config.json into what vLLM loads.

Each function gives the settings to change. To vLLM, tap i is the input of layer i. The trainers,
except speculators, name the layer whose output they tap, which is one less.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

Changes = dict[str, Any]
TAPS = "eagle_aux_hidden_state_layer_ids"
_ARCHITECTURES = {
    "Qwen3Eagle3Model": "Eagle3Qwen3ForCausalLM",  # DeepSpec
    "PEagleDraftModel": "Eagle3LlamaForCausalLM",  # SpecForge
    "QwenDFlashDraftModel": "DFlashDraftModel",  # AngelSlim
}
_DSPARK_SETTINGS = (
    "markov_rank",
    "markov_head_type",
    "enable_confidence_head",
    "confidence_head_with_markov",
)


class Checkpoint(NamedTuple):
    config: Mapping[str, Any]  # its config.json
    tensors: Collection[str]  # empty if the names cannot be read

    def declares(self, word: str) -> bool:
        keys = ("speculators_model_type", "architectures", "model_type")
        return any(word in str(self.config.get(key)).lower() for key in keys)

    def holds(self, *parts: str) -> bool:
        return any(part in name for name in self.tensors for part in parts)

    def setting(self, key: str, default: Any = None) -> Any:
        """Block drafters keep their settings at the top level or under `dflash_config`."""
        nested = self.config.get("dflash_config") or {}
        return nested.get(key, self.config.get(key, default))

    @property
    def architecture(self) -> str | None:
        return next(iter(self.config.get("architectures") or ()), None)

    @property
    def speculators_type(self) -> str | None:
        """None unless the speculators library wrote it."""
        return self.config.get("speculators_model_type")

    @property
    def is_qwen3_dspark(self) -> bool:
        if self.speculators_type:
            return self.speculators_type == "dspark"
        if self.architecture == "DSparkDraftModel":  # SpecForge's name, and DeepSeek-V4's
            return self.config.get("model_type") == "qwen3"
        return self.architecture == "Qwen3DSparkModel"


def named_taps(checkpoint: Checkpoint) -> list[int]:
    """The target's hidden states that the drafter names, as vLLM counts them."""
    config, nested = checkpoint.config, checkpoint.config.get("eagle_config") or {}
    if taps := config.get(TAPS) or config.get("aux_hidden_state_layer_ids"):
        return list(taps)
    layers = (
        nested.get(TAPS)  # SpecForge and ModelOpt
        or config.get("aux_hidden_states_layer_ids")  # AngelSlim
        or checkpoint.setting("target_layer_ids")  # DeepSpec, and block drafters
        or config.get("dspark_target_layer_ids")
    )
    if layers:
        return [layer + 1 for layer in layers]
    return list(nested.get("layer_ids") or checkpoint.setting("layer_ids") or ())


def unsupported_parts(checkpoint: Checkpoint) -> Iterator[str]:
    """What the trainers can make and vLLM has no layer for."""
    if checkpoint.setting("projector_type") == "domino":
        yield "a Domino head"
    if checkpoint.declares("dflare"):
        yield "DFlare's layers"
    head = str(checkpoint.setting("markov_head_type") or "vanilla").lower()
    if checkpoint.is_qwen3_dspark and checkpoint.setting("markov_rank") and head != "vanilla":
        yield f"a Markov head of the type {head!r}"


def _common(checkpoint: Checkpoint) -> Changes:
    config, changes = checkpoint.config, {}
    if checkpoint.architecture in _ARCHITECTURES and not checkpoint.speculators_type:
        changes["architectures"] = [_ARCHITECTURES[checkpoint.architecture]]
    # vLLM takes a null for a value.
    defaults: Changes = {
        "target_hidden_size": config.get("hidden_size"),
        "eagle_config": {},
        "dflash_config": {},
    }
    nulls = [key for key in defaults if key in config and config[key] is None]
    return changes | {key: defaults[key] for key in nulls if defaults[key] is not None}


def _eagle_family(checkpoint: Checkpoint) -> Changes:
    changes = _common(checkpoint)
    # To EAGLE, `bias` is that of `fc`. vLLM would give attention biases and never fill them.
    if checkpoint.config.get("bias") and not checkpoint.holds("o_proj.bias"):
        changes["bias"] = False
    return changes


def eagle(checkpoint: Checkpoint) -> Changes:
    changes = _eagle_family(checkpoint)
    if checkpoint.holds("q_proj.bias"):
        changes["qkv_bias"] = True
    return changes


def eagle3(checkpoint: Checkpoint) -> Changes:
    changes = _eagle_family(checkpoint)
    if taps := named_taps(checkpoint):
        # vLLM sizes `fc` for three layers, whatever the list that it taps them by.
        changes |= {TAPS: taps, "num_aux_hidden_states": len(taps)}
    return changes


def _block(checkpoint: Checkpoint) -> Changes:
    config, changes = checkpoint.config, _common(checkpoint)
    if "sliding_window_non_causal" in config and checkpoint.speculators_type != "dspine":
        # That key is about windowed layers, and vLLM would apply it to all. With None, vLLM makes
        # those causal and lets a full layer see its whole block, as the trainer does.
        causal = False if config["sliding_window_non_causal"] else None
        changes["dflash_config"] = {"causal": causal}
    own, target = config.get("num_hidden_layers"), config.get("num_target_layers")
    if not named_taps(checkpoint) and isinstance(own, int) and target:
        changes["target_layer_ids"] = _spread_layers(own, target)
    return changes


def _spread_layers(count: int, target_layers: int) -> list[int]:
    """The trainers' default: evenly from the second layer to the third from last."""
    if count == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (count - 1)) for index in range(count)]


def dflash(checkpoint: Checkpoint) -> Changes:
    changes = _block(checkpoint)
    # DeepSpec writes a DFlash drafter as a DSpark one with no Markov head.
    if is_headless_dspark(checkpoint):
        changes["architectures"] = ["DFlashDraftModel"]
        changes["sample_from_anchor"] = drafts_from_anchor(checkpoint)
    return changes


def dspark(checkpoint: Checkpoint) -> Changes:
    changes = _block(checkpoint)
    if checkpoint.is_qwen3_dspark and not checkpoint.speculators_type:
        # SpecForge keeps these under `dflash_config`, where vLLM does not look for them.
        given = {key: checkpoint.setting(key) for key in _DSPARK_SETTINGS}
        changes |= {"architectures": ["Qwen3DSparkModel"], "markov_rank": 0}
        changes |= {key: value for key, value in given.items() if value is not None}
    return changes


def is_headless_dspark(checkpoint: Checkpoint) -> bool:
    return checkpoint.is_qwen3_dspark and checkpoint.setting("markov_rank") == 0


def drafts_from_anchor(checkpoint: Checkpoint) -> bool:
    """Whether a block's first token, which is the target's own, also gives a draft."""
    is_dspark = checkpoint.declares("dspark") or "markov_rank" in checkpoint.config
    by_default = is_dspark and not checkpoint.speculators_type
    return bool(checkpoint.setting("sample_from_anchor", by_default))


def trained_block(checkpoint: Checkpoint) -> int | None:
    if (size := checkpoint.setting("block_size")) is None:
        return None
    return max(1, size if drafts_from_anchor(checkpoint) else size - 1)
