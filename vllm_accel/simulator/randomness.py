"""Makes random operators follow the NPU's generators, although the CPU draws the numbers."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch_npu

_OFFSET_STEP = 4  # the generator takes only multiples of four


def seeded(kernel: Callable[[], Any], arguments: Iterable[object]) -> Callable[[], Any]:
    """`kernel`, with a random state of its own that is fixed now and advances on each replay."""
    if torch_npu.npu.is_current_stream_capturing():  # a generator cannot be read during a capture
        seed = int(torch.randint(1 << 62, (), device="cpu"))
    else:
        default = torch_npu.npu.default_generators[torch_npu.npu.current_device()]
        generator = next((a for a in arguments if isinstance(a, torch.Generator)), default)
        offset = generator.get_offset()
        generator.set_offset(offset + _OFFSET_STEP)
        seed = hash((generator.initial_seed(), offset))
    state = torch.Generator("cpu").manual_seed(seed).get_state()

    def run() -> Any:
        nonlocal state
        # Not every operator takes a generator, so borrow the CPU's default one.
        host_state = torch.get_rng_state()
        torch.set_rng_state(state)
        try:
            return kernel()
        finally:
            state = torch.get_rng_state()
            torch.set_rng_state(host_state)

    return run
