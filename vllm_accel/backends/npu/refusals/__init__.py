"""Everything that the NPU cannot do yet, checked before weights load. docs/support.md lists it."""

from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING

from vllm_accel.backends.npu.refusals import latent, models, settings
from vllm_accel.backends.npu.refusals.families import warn_of_untested
from vllm_accel.backends.npu.refusals.models import DTYPES, HEAD_SIZES
from vllm_accel.backends.npu.refusals.settings import BLOCK_SIZE, refused_variables
from vllm_accel.errors import SeveralErrors

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["BLOCK_SIZE", "DTYPES", "HEAD_SIZES", "REFUSALS", "check_supported", "refused_variables"]

# A start reports the first match, so a general cause comes before its consequences.
REFUSALS = (*models.REFUSALS, *latent.REFUSALS, *settings.REFUSALS)


def check_supported(config: "VllmConfig") -> None:
    messages: list[str] = []
    for refusal in REFUSALS:
        # A refusal may rely on those before it, and fail on a model that they have refused.
        with suppress(Exception) if messages else nullcontext():
            if found := refusal.find(config):
                messages.append(refusal.message(found))
    if messages:
        raise SeveralErrors(*messages)
    warn_of_untested(config)
