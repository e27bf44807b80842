"""The one interface between shared code and a device.

Attention, the communicator, the compiler and memory stay on vLLM's `Platform`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    import torch
    from vllm.config import ProfilerConfig, VllmConfig
    from vllm.model_executor.layers.attention import Attention
    from vllm.profiler.wrapper import WorkerProfiler

    from vllm_accel.backends.fused_pass import FusedPass
    from vllm_accel.backends.low_precision import LowPrecisionMatmul


@dataclass(frozen=True)
class Capabilities:
    """What shared code may ask about a device, in place of its name."""

    # Attention takes its lengths from the host, so they must be exact there and
    # every replay needs an update.
    host_lengths: bool = False
    # The most graphs that a process can hold. Each piece of a piecewise graph counts.
    max_graphs: int | None = None
    # What its runtime's errors hold when it has no stream left, or no memory.
    no_streams_signs: tuple[str, ...] = ()
    no_memory_signs: tuple[str, ...] = ()
    # vLLM's own worker opens this device, pools its memory and profiles its graphs.
    known_to_vllm: bool = True
    # Under `auto`, draft trees unless told not to. Set where their cost has been measured.
    trees_by_default: bool = False
    # Start-up times the lean drafter's matmuls against the original weights.
    times_low_precision: bool = False
    # Its compiler takes vLLM's ReplaySSM kernels.
    replayssm: bool = False
    # All of a Triton program's temporaries must fit an on-chip buffer of about 192 KiB.
    small_kernel_buffer: bool = False


class Lengths(NamedTuple):
    """Exact lengths of one forward pass, for its real requests only."""

    query_lens: np.ndarray  # [num_reqs]
    seq_lens: np.ndarray  # [num_reqs], this pass's tokens included


# Maps a draft step to its lengths. Step 0 is the target's pass, which the drafter's
# prefill shares, and step s > 0 is the drafter's s-th decode. A call may wait for the
# device to verify the last drafts, so ask as late as possible.
LengthSource = Callable[[int], Lengths]


def block_step(num_tokens: int) -> int:
    """The draft step of a pass over a block of this many tokens after the verified ones."""
    return -num_tokens


class TreeMask(NamedTuple):
    """A pass in which each request's last cached tokens are the nodes of a tree."""

    seq_lens: "torch.Tensor"  # [rows], the nodes included
    # [rows, nodes] int64. Bit j is set if a node sees node j, itself included.
    ancestors: "torch.Tensor"
    query_len: int  # The last nodes are this pass's tokens.
    # For lengths on the host, which are kept for chains: a chain's pass `draft_step` has
    # `chain_query_len` tokens in each row, and `extra_keys` fewer keys than this one.
    draft_step: int
    chain_query_len: int
    extra_keys: int


# Writes a layer's attention, given the layer, its queries, its block table and its output.
TreeAttention = Callable[["Attention", "torch.Tensor", "torch.Tensor", "torch.Tensor"], None]


class TopPSampler(Protocol):
    def __call__(
        self,
        logits: "torch.Tensor",  # [rows, vocab_size], only read
        idx_mapping: "torch.Tensor",  # [rows], -1 for a pad row
        positions: "torch.Tensor",  # [rows]
        temperature: "torch.Tensor",  # [max_num_reqs], as are the next three
        seeds: "torch.Tensor",
        top_k: "torch.Tensor",
        top_p: "torch.Tensor",
        scaled: bool,  # the logits are already divided by the temperature
    ) -> "torch.Tensor":
        """The tokens [rows] that vLLM's sampler draws. A row with top-k comes filtered already."""


class GraphParameters:
    """The host-side arguments of one manager's graphs.

    This base serves devices whose kernels read everything from device memory.
    """

    def recording(self, key: Hashable) -> AbstractContextManager[None]:
        """File the attention calls that are captured inside this context under `key`."""
        return nullcontext()

    def replay(self, key: Hashable, launch: Callable[[], None], lengths: LengthSource) -> None:
        """Call `launch`, which enqueues graph `key`, and give that graph its lengths."""
        launch()


class DeviceBackend(ABC):
    """One kind of device."""

    capabilities: Capabilities

    def set_up_process(self) -> None:  # noqa: B027
        """Register kernels and patch what must be patched, before a worker is built."""

    def open_device(self, index: int) -> "torch.device":
        """Make a device current. Needed only where it is not `known_to_vllm`."""
        raise NotImplementedError

    def set_up_worker(self, config: "VllmConfig", device: "torch.device") -> None:  # noqa: B027
        """Tune and check a device that `open_device` opened, before its ranks connect."""

    def check_reload(self, config: "VllmConfig") -> None:  # noqa: B027
        """Raise if this model's weights cannot be replaced in place."""

    def needs_host_lengths(self, config: "VllmConfig") -> bool:
        """`capabilities.host_lengths`, unless no attention of this engine reads them there."""
        return self.capabilities.host_lengths

    def new_profiler(self, config: "ProfilerConfig") -> "WorkerProfiler":
        """Needed only where the device is not `known_to_vllm`."""
        raise NotImplementedError

    def max_graphs(self, config: "VllmConfig") -> int | None:
        """`capabilities.max_graphs`, or fewer where a graph's collectives also count."""
        return self.capabilities.max_graphs

    @abstractmethod
    def new_graph_parameters(self) -> GraphParameters:
        """Empty graph parameters, to be owned by one manager."""

    @abstractmethod
    def round_attention_builders(self) -> tuple[type, ...]:
        """The attention metadata builders that the fast path can drive.

        For a uniform decode batch, such a builder's `build` depends on the host for
        nothing but the batch's shape, and never waits for the device.
        """

    def can_capture_metadata(self, builder: object) -> bool:
        """Whether the fast path can drive this builder, as it is configured."""
        return type(builder) in self.round_attention_builders()

    @abstractmethod
    def tree_attention(self, mask: TreeMask) -> TreeAttention:
        """The attention of one pass, for each of its layers."""

    @abstractmethod
    def tree_attention_unsupported_reason(self, layer: "Attention") -> str | None:
        """What `layer` has that `tree_attention` does not cover."""

    def top_p_sampler(self) -> TopPSampler | None:
        """A faster way to draw than filtering the logits first, if the device has one."""
        return None

    @abstractmethod
    def low_precision_matmul(self) -> type["LowPrecisionMatmul"]:
        """How the lean drafter stores and multiplies its weights."""

    def fused_pass(self) -> type["FusedPass"] | None:
        """The device's own kernels for a dense target's decode pass, if it has any."""
        return None

    def replayssm_verify(self) -> Callable[..., None]:
        """Stands in for vLLM's `gdn_replayssm_verify`. Needed only with that capability."""
        raise NotImplementedError

    def max_cache_bytes(self, config: "VllmConfig", layers: dict[str, Any]) -> int | None:
        """The largest KV cache for `layers` that attention can address, if there is a limit."""
        return None

    def lasting_draft_metadata_builders(self) -> tuple[type, ...]:
        """The builders whose metadata for the first draft decode step holds for the later ones."""
        return ()


def current_backend() -> DeviceBackend:
    """The backend of the active platform."""
    # Resolving the platform imports this module.
    from vllm.platforms import current_platform

    backend: DeviceBackend = current_platform.device_backend()
    return backend
