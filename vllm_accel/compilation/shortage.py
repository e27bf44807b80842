"""Turns a device that runs out of memory or streams at start-up into the flag to change.

No smaller plan is tried: a failed capture can leave its stream and pool unusable, and ranks
must all capture the same graphs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from vllm_accel.backends.base import Capabilities
from vllm_accel.compilation.plan import FEWER_GRAPHS
from vllm_accel.errors import AccelError, chain_of

if TYPE_CHECKING:
    from vllm.config import CacheConfig

# In torch's and the drivers' errors. Only some of these are a `torch.OutOfMemoryError`.
_NO_MEMORY = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
_SMALLER_BATCHES = (
    "--max-num-seqs, --max-num-batched-tokens or the capture sizes in --compilation-config"
)


@contextmanager
def shortage_explained(
    doing: str, device: Capabilities, cache: "CacheConfig | None" = None
) -> Iterator[None]:
    """`cache` is given once the KV cache takes memory, and so can give some back."""
    try:
        yield
    except Exception as error:
        # Ending a broken capture may raise another error on top of the first.
        said = " ".join(map(str, chain_of(error)))
        if any(sign in said for sign in device.no_streams_signs):
            raise AccelError(
                f"The device ran out of streams while {doing}. Each graph takes one, and other "
                f"processes on the device may hold some. {FEWER_GRAPHS}"
            ) from error
        if any(sign in said for sign in (*_NO_MEMORY, *device.no_memory_signs)):
            hint = f"{_cache_setting(cache)}, or else " if cache else ""
            raise AccelError(
                f"The device ran out of memory while {doing}. Lower {hint}{_SMALLER_BATCHES}."
            ) from error
        raise


def _cache_setting(cache: "CacheConfig") -> str:
    """The one that decides the cache's size."""
    if cache.num_gpu_blocks_override:
        return f"--num-gpu-blocks-override (now {cache.num_gpu_blocks_override})"
    if cache.kv_cache_memory_bytes:
        return f"--kv-cache-memory-bytes (now {cache.kv_cache_memory_bytes})"
    return f"--gpu-memory-utilization (now {cache.resolved_gpu_memory_utilization})"
