"""Everything that the NPU cannot do yet, checked before weights load. docs/support.md lists it."""

from typing import TYPE_CHECKING

from vllm_accel.backends.npu.refusals import latent, models, settings
from vllm_accel.backends.npu.refusals.families import warn_of_untested
from vllm_accel.backends.npu.refusals.models import DTYPES, HEAD_SIZES
from vllm_accel.backends.npu.refusals.settings import BLOCK_SIZE, refused_variables
from vllm_accel.errors import AccelError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["BLOCK_SIZE", "DTYPES", "HEAD_SIZES", "REFUSALS", "check_supported", "refused_variables"]

# The first match is reported, so a general cause comes before its consequences.
REFUSALS = (*models.REFUSALS, *latent.REFUSALS, *settings.REFUSALS)


def check_supported(config: "VllmConfig") -> None:
    for refusal in REFUSALS:
        if found := refusal.find(config):
            raise AccelError(refusal.message(found))
    warn_of_untested(config)
