"""Everything that the NPU cannot do yet, checked before weights load. docs/support.md lists it."""

from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING

from vllm_accel.backends.npu.refusals import connectors, latent, models, settings
from vllm_accel.backends.npu.refusals.base import Refusal
from vllm_accel.backends.npu.refusals.families import warn_of_untested
from vllm_accel.backends.npu.refusals.models import DTYPES, HEAD_SIZES
from vllm_accel.backends.npu.refusals.settings import BLOCK_SIZE, refused_variables
from vllm_accel.errors import SeveralErrors

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = [
    "BLOCK_SIZE",
    "DTYPES",
    "HEAD_SIZES",
    "REFUSALS",
    "check_connector",
    "check_supported",
    "refused_variables",
]

# A start reports the first match, so a general cause comes before its consequences.
REFUSALS = (*models.REFUSALS, *latent.REFUSALS, *settings.REFUSALS, *connectors.REFUSALS)


def check_supported(config: "VllmConfig") -> None:
    _refuse(config, REFUSALS)
    warn_of_untested(config)


def check_connector(config: "VllmConfig") -> None:
    """Before vLLM looks the connector up, and fails on a name that only vllm-ascend has."""
    _refuse(config, connectors.REFUSALS)


def _refuse(config: "VllmConfig", refusals: tuple[Refusal, ...]) -> None:
    messages: list[str] = []
    for refusal in refusals:
        # A refusal may rely on those before it, and fail on a model that they have refused.
        with suppress(Exception) if messages else nullcontext():
            if found := refusal.find(config):
                messages.append(refusal.message(found))
    if messages:
        raise SeveralErrors(*messages)
