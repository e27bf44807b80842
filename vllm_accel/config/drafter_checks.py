"""Checks a drafter against its target before weights load.

Verification hides a drafter that does not fit: the text stays right, and nothing is accepted.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import torch
from vllm.config import ModelConfig, SpeculativeConfig
from vllm.config.speculative import MTPModelTypes
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

from vllm_accel.config.checkpoints import mtp_config
from vllm_accel.config.default import lacks_mtp_tensors
from vllm_accel.config.drafter_kinds import kind_of
from vllm_accel.config.drafter_tensors import Build, Layout, tensor_faults
from vllm_accel.config.options import SPECULATION
from vllm_accel.config.weights import Weights, read_weights
from vllm_accel.errors import AccelError

_OTHER_MODEL = "It was made for another model, so give this model's own drafter."
_MEND = "Correct it, or export the drafter again."
# Checkpoints of one family round their vocabulary up by different amounts, up to this share.
_PADDING = 0.01
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")


def _is_bundled(settings: dict[str, Any]) -> bool:
    is_mtp = settings.get("method") in ("mtp", *get_args(MTPModelTypes))
    return is_mtp and not settings.get("model") and not settings.get("subfolder")


def check_names_a_drafter(settings: dict[str, Any], target: ModelConfig) -> None:
    """vLLM would take the target itself for its MTP drafter, or end in a TypeError."""
    if not _is_bundled(settings):
        return
    # The Transformers backend builds a drafter for any model that has this key.
    if mtp_config(target) is None and not getattr(target.hf_text_config, "num_mtp_layers", None):
        raise AccelError(
            f"{target.model!r} ({target.architecture}) bundles no MTP drafter. Use "
            f'"method": "auto" in {SPECULATION}, with a drafter made for it as "model".'
        )
    if settings.get("num_speculative_tokens") is None:
        raise AccelError(
            f'method "mtp" needs num_speculative_tokens in {SPECULATION}. Add it, or use "auto".'
        )


def drafter_weights(settings: dict[str, Any], args: EngineArgs, target: ModelConfig) -> Weights:
    """Empty if the drafter has no files that we can read, or will not be loaded from them."""
    own = settings.get("draft_load_config")
    load_format = own.get("load_format", "auto") if isinstance(own, dict) else None
    load_format = load_format or getattr(own, "load_format", args.load_format)
    if load_format == "dummy":
        return Weights()
    if _is_bundled(settings):
        return read_weights(target.model, target.revision, role="model")
    model = str(settings.get("model"))
    if load_format == "auto" and _lacks_weight_files(Path(model)):
        raise AccelError(f"The drafter {model!r} has no weight files. Download it again.")
    # `model` may also be a word, such as `ngram`, or an address in cloud storage.
    if Path(model).is_dir() or (model.count("/") == 1 and model[0] not in "./"):
        return read_weights(model, settings.get("revision"))
    return Weights()


def _lacks_weight_files(folder: Path) -> bool:
    has_config = (folder / "config.json").is_file()
    return has_config and not any(file.suffix in _WEIGHT_SUFFIXES for file in folder.rglob("*"))


def check_drafter(speculation: SpeculativeConfig, weights: Weights) -> None:
    draft, target = speculation.draft_model_config, speculation.target_model_config
    # With no method, vLLM goes by the drafter's name, and defaults to `draft_model`.
    has_fc = "fc.weight" in weights.tensors or "model.fc.weight" in weights.tensors
    if speculation.method == "draft_model" and has_fc:
        raise AccelError(
            f"The drafter {draft.model!r} reads the target's hidden states, so it is no "
            f'draft_model. Use "method": "auto" in {SPECULATION}.'
        )
    # Other methods have no model, or one that vLLM checks itself.
    if draft is None or not speculation.uses_target_hidden_states:
        return
    if draft.model in (target.model, target.model_weights) and layout_of(speculation) is None:
        faults = _bundled_faults(speculation, weights)
    else:
        faults = _faults(speculation, weights)
    if fault := next(faults, None):
        raise AccelError(f"The drafter {draft.model!r} does not fit {target.model!r}: {fault}")


def _module(draft: ModelConfig) -> str:
    return registry._SPECULATIVE_DECODING_MODELS.get(draft.architecture, ("",))[0]


def layout_of(speculation: SpeculativeConfig) -> Callable[[Build], Layout] | None:
    draft, kind = speculation.draft_model_config, kind_of(speculation)
    # This architecture shares a class with DFlash, but not the names in its files.
    if kind is None or "Muse" in draft.architecture:
        return None
    return kind.layouts.get(_module(draft))


def _bundled_faults(speculation: SpeculativeConfig, weights: Weights) -> Iterator[str]:
    if speculation.method == "mtp" and lacks_mtp_tensors(speculation.target_model_config, weights):
        yield (
            "the checkpoint has no MTP tensors, which fine-tuning often drops. Give the original "
            f'checkpoint as "model" in {SPECULATION}, or use "method": "auto" for lookup alone.'
        )


def _faults(speculation: SpeculativeConfig, weights: Weights) -> Iterator[str]:
    """Only the first fault is taken, so a check may assume that those before it passed."""
    draft, target = speculation.draft_model_config, speculation.target_model_config
    yield from _vocabulary_faults(draft, target, weights)
    taps = _tapped_layers(speculation)
    layers = target.get_total_num_hidden_layers()
    if taps and not (len(set(taps)) == len(taps) and 0 <= min(taps) <= max(taps) <= layers):
        yield (
            f"it reads the hidden states after layers {list(taps)}, which must differ and lie "
            f"within the model's {layers} layers. {_OTHER_MODEL}"
        )
    if (layout_for := layout_of(speculation)) is None:
        return  # an architecture whose widths and tensors we do not know
    config = draft.hf_config
    width = config.hidden_size
    if speculation.method != "eagle":
        width = getattr(config, "target_hidden_size", width)
    # A model with several residual streams may give the drafter one of them or all.
    hidden = target.get_hidden_size()
    if width not in (hidden, hidden * getattr(target.hf_text_config, "hc_mult", 1)):
        yield f"it is for a hidden size of {width}, and the model's is {hidden}. {_OTHER_MODEL}"

    if speculation.speculator_config.parallel_drafting:
        yield from _block_faults(config, taps, target.get_vocab_size())
    for key in ("hidden_act", "rms_norm_eps"):  # The speculators format fills in no defaults.
        if not hasattr(config, key):
            yield f"its config.json lacks {key}. {_MEND}"
    if config.hidden_act != "silu":
        yield f"its hidden_act is {config.hidden_act!r}, and vLLM's class has only 'silu'. {_MEND}"

    has_fc = speculation.uses_aux_hidden_states and getattr(config, "use_aux_hidden_state", True)
    tapped_width = (len(taps) or 3) * width if has_fc else None
    build = Build(config, tapped_width, is_qwen3=_module(draft).startswith("qwen3"))
    try:
        layout = layout_for(build)
    except (AttributeError, KeyError) as error:
        absent = error.name if isinstance(error, AttributeError) else error.args[0]
        yield f"its config.json lacks {absent}. {_MEND}"
    if weights.tensors:
        shapes = {name: tensor.shape for name, tensor in weights.tensors.items()}
        quantised = getattr(config, "quantization_config", None) is not None
        yield from tensor_faults(layout, shapes, quantised)
        yield from _d2t_faults(build.draft_vocab, target.get_vocab_size(), weights)


def _block_faults(config: Any, taps: tuple[int, ...], vocab_size: int) -> Iterator[str]:
    nested = getattr(config, "dflash_config", {})
    if not taps:
        yield f"its config.json lacks target_layer_ids. {_MEND}"
    mask = nested.get("mask_token_id", getattr(config, "mask_token_id", None))
    if mask is None:
        yield f"its config.json lacks mask_token_id. {_MEND}"
    elif mask >= vocab_size:
        yield f"its mask token, {mask}, is none of the model's {vocab_size}. {_OTHER_MODEL}"
    slides = nested.get("use_swa") or "sliding_attention" in (
        getattr(config, "layer_types", None) or ()
    )
    if slides and not nested.get("swa_window_size", getattr(config, "sliding_window", None)):
        yield f"it has windowed layers, and no sliding_window with use_sliding_window. {_MEND}"


def _tapped_layers(speculation: SpeculativeConfig) -> tuple[int, ...]:
    """Empty if the drafter names none. The target then supplies three."""
    if not speculation.uses_aux_hidden_states:
        return ()
    return get_eagle3_aux_layers_from_config(speculation) or ()


def _vocabulary_faults(draft: ModelConfig, target: ModelConfig, weights: Weights) -> Iterator[str]:
    size, wanted = draft.get_vocab_size(), target.get_vocab_size()
    # With the target's embeddings it can read every token, even those that it never drafts.
    shares_embeddings = not any("embed_tokens" in name for name in weights.tensors)
    less_padded = (1 - _PADDING) * wanted <= size < wanted
    if size != wanted and not (shares_embeddings and less_padded):
        yield f"its vocabulary has {size} tokens, and the model's has {wanted}. {_OTHER_MODEL}"


def _d2t_faults(size: int, vocab_size: int, weights: Weights) -> Iterator[str]:
    """Draft token i is the target's token i + d2t[i]."""
    if "d2t" not in weights.tensors or (offsets := weights.load("d2t")) is None:
        return
    hint = "Export the drafter again, or give this model's own."
    if offsets.shape != (size,):
        yield f"d2t is {list(offsets.shape)}, and its config.json implies {[size]}. {hint}"
    tokens = torch.arange(size) + offsets.long()
    if not (tokens.min() >= 0 and tokens.max() < vocab_size and len(tokens.unique()) == size):
        yield (
            f"d2t must give each draft token an offset to a different one of the model's "
            f"{vocab_size} tokens, and it leads to ids from {tokens.min()} to {tokens.max()}. "
            + hint
        )
    if size == vocab_size and offsets.any():
        yield f"d2t reorders the whole vocabulary, for which vLLM applies none. {hint}"
