"""Lookup with no drafter, as one of vLLM's custom speculative methods."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from vllm_accel.config.options import SPECULATION, SpeculationOptions
from vllm_accel.errors import AccelError
from vllm_accel.logger import logger

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig

LOOKUP = "lookup"
_NGRAM_MODELS = ("ngram", "[ngram]")
_LIKE_LOOKUP = ("ngram", "ngram_gpu", "suffix")
_SUFFIX_DEPTH = 8  # vLLM's default


class LookupConfig(SpeculatorConfig):
    base_method = "ngram"  # like that, it has no checkpoint
    speculator_class = "vllm_accel.worker.v2.spec_decode.lookup.LookupSpeculator"

    @classmethod
    def default_model(cls, spec: "SpeculativeConfig") -> str:
        return LOOKUP

    @property
    def num_lookahead_tokens(self) -> int:
        """Lookup writes no cache, but a step that changes the depth pads its rows this far."""
        return int(self.num_speculative_tokens)


def offer_lookup() -> None:
    logger.info(
        """vllm_accel: speculation is off. %s '{"method": "auto"}' turns it on. With no drafter, """
        "that drafts from each request's own text.",
        SPECULATION,
    )


def with_ngram_as_lookup(settings: dict[str, Any]) -> dict[str, Any]:
    """vLLM's own kernels for these methods have not been tried on every device."""
    from vllm.platforms import current_platform

    named = settings.get("model") in _NGRAM_MODELS
    method = settings.get("method") or ("ngram" if named else None)
    if method not in _LIKE_LOOKUP or current_platform.runs_vllms_ngram_kernels():
        return settings
    ignored = [key for key in settings if key.startswith(("prompt_lookup_", "suffix_decoding_"))]
    logger.warning(
        "vllm_accel: on this device, method %r is served by method 'lookup', which copies from "
        "the longest match in the request's own text.%s",
        method,
        f" It ignores {', '.join(ignored)}." if ignored else "",
    )
    kept = {key: value for key, value in settings.items() if key not in (*ignored, "model")}
    depth = {"num_speculative_tokens": _SUFFIX_DEPTH} if method == "suffix" else {}
    return depth | kept | {"method": LOOKUP}


def lookup_options(settings: dict[str, Any], options: SpeculationOptions) -> SpeculationOptions:
    """The options of lookup alone. `settings` is what the user wrote."""
    if settings.get("lookup") is not None and not options.lookup:
        raise AccelError(
            f'With no drafter, "lookup": false leaves nothing to draft. Add a drafter as "model" '
            f'in {SPECULATION}, or use "method": "none".'
        )
    for key in ("model", "lean_drafter", "enable_adaptive_verification"):
        if settings.get(key):
            raise AccelError(f"Lookup alone has no drafter. Remove {key} from {SPECULATION}.")
    if settings["method"] == LOOKUP and settings.get("num_speculative_tokens") is None:
        raise AccelError(
            f'method "lookup" needs num_speculative_tokens in {SPECULATION}. Add it, or use "auto".'
        )
    return replace(options, lookup=True, lean_drafter=False)


def drafter_options(settings: dict[str, Any], options: SpeculationOptions) -> SpeculationOptions:
    """The options of any method but lookup alone. `settings` is what the user wrote."""
    if settings.get("successors") is not None and options.successors:
        raise AccelError(
            'The table of successors is for "method": "lookup", and for "auto" with no drafter. '
            f"Remove successors from {SPECULATION}."
        )
    return replace(options, successors=False)


def check_scope(options: SpeculationOptions, scheduler_cls: object) -> None:
    if options.lookup_scope == "request":
        return
    if not options.lookup:
        raise AccelError(f'lookup_scope needs lookup. Set "lookup": true in {SPECULATION}.')
    if scheduler_cls is not None:
        raise AccelError(
            '"lookup_scope": "server" needs our scheduler, to keep each cache_salt\'s replies '
            "apart. Remove it, or --scheduler-cls."
        )
