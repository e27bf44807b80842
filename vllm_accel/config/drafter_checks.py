"""Checks a drafter against its target before weights load.

Verification hides a drafter that does not fit: the text stays right, and nothing is accepted.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import torch
from vllm.config import ModelConfig, SpeculativeConfig
from vllm.config.speculative import MTPModelTypes
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

from vllm_accel.config.checkpoints import mtp_config
from vllm_accel.config.default import lacks_mtp_tensors
from vllm_accel.config.drafter_tensors import Layout, layout_of, tensor_faults
from vllm_accel.config.options import SPECULATION
from vllm_accel.config.weights import Weights, read_weights
from vllm_accel.errors import AccelError

_OTHER_MODEL = "It was made for another model, so give this model's own drafter."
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
    """Also completes the configuration of a sound drafter that vLLM would misread."""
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
    if draft.model in (target.model, target.model_weights) and layout_of(draft) is None:
        faults = _bundled_faults(speculation, weights)
    else:
        faults = _faults(speculation, weights)
    if fault := next(faults, None):
        raise AccelError(f"The drafter {draft.model!r} does not fit {target.model!r}: {fault}")


def _bundled_faults(speculation: SpeculativeConfig, weights: Weights) -> Iterator[str]:
    if speculation.method == "mtp" and lacks_mtp_tensors(speculation.target_model_config, weights):
        yield (
            "the checkpoint has no MTP tensors, which fine-tuning often drops. Give the original "
            f'checkpoint as "model" in {SPECULATION}, or use "method": "auto" for lookup alone.'
        )


def _faults(speculation: SpeculativeConfig, weights: Weights) -> Iterator[str]:
    """Only the first fault is taken, so a check may assume that those before it passed."""
    draft, target = speculation.draft_model_config, speculation.target_model_config
    layout = layout_of(draft)
    yield from _vocabulary_faults(draft, target, weights)
    taps = _tapped_layers(speculation)
    layers = target.get_total_num_hidden_layers()
    if taps and not (len(set(taps)) == len(taps) and 0 <= min(taps) <= max(taps) <= layers):
        yield (
            f"it reads the hidden states after layers {list(taps)}, which must differ and lie "
            f"within the model's {layers} layers. {_OTHER_MODEL}"
        )
    if layout is None:  # an architecture whose widths and tensors we do not know
        return
    config = draft.hf_config
    width = config.hidden_size
    if layout is not Layout.EAGLE:
        width = getattr(config, "target_hidden_size", None) or width
    # A model with several residual streams may give the drafter one of them or all.
    hidden = target.get_hidden_size()
    if width not in (hidden, hidden * getattr(target.hf_text_config, "hc_mult", 1)):
        yield f"it is for a hidden size of {width}, and the model's is {hidden}. {_OTHER_MODEL}"

    _complete_config(config, layout, taps, weights)
    if weights.tensors:
        inputs = (len(taps) or 3) * width if speculation.uses_aux_hidden_states else None
        yield from tensor_faults(draft, layout, weights, inputs)
        yield from _d2t_faults(config, target.get_vocab_size(), weights)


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


def _complete_config(config: Any, layout: Layout, taps: tuple[int, ...], weights: Weights) -> None:
    # vLLM sizes `fc` for three layers, whatever the list that it taps them by.
    if layout is Layout.EAGLE3 and taps:
        config.num_aux_hidden_states = len(taps)
    if layout is Layout.BLOCK:
        return
    # To EAGLE, `bias` is that of `fc`. vLLM would give attention biases and never fill them.
    if getattr(config, "bias", False) and not any("o_proj.bias" in n for n in weights.tensors):
        config.bias = False
    if layout is Layout.EAGLE and any("q_proj.bias" in name for name in weights.tensors):
        config.qkv_bias = True


def _d2t_faults(config: Any, vocab_size: int, weights: Weights) -> Iterator[str]:
    """Draft token i is the target's token i + d2t[i]."""
    size = getattr(config, "draft_vocab_size", None) or config.vocab_size
    if "d2t" not in weights.tensors or (offsets := weights.load("d2t")) is None:
        return
    tokens = torch.arange(size) + offsets.long()
    if not (tokens.min() >= 0 and tokens.max() < vocab_size and len(tokens.unique()) == size):
        yield (
            f"d2t must give each draft token an offset to a different one of the model's "
            f"{vocab_size} tokens, and it leads to ids from {tokens.min()} to {tokens.max()}. "
            "Export the drafter again, or give this model's own."
        )
