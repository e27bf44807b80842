"""The fused target pass, over two random layers."""

import torch

from vllm_accel.backends.cuda.fused.decoder import FusedDecoder
from vllm_accel.backends.fused_pass import DecodeBatch
from vllm_accel.selftest.cuda import models, reference
from vllm_accel.selftest.registry import Skipped, check

_BREAKS = "the fused target pass"
_AVOID = """pass --additional-config '{"vllm_accel": {"fused_target": false}}'"""


def check_pass(
    device: torch.device,
    sizes: models.Sizes,
    dtype: torch.dtype,
    seq_lens: list[int],
    query_len: int,
    tree: bool,
) -> tuple[FusedDecoder, DecodeBatch, torch.Tensor]:
    """Returns the pass, its batch and its result, all on the device."""
    model = models.make_model(sizes, dtype, windows=(None, 20), taps=(0, 1, 2))
    batch, sees = models.make_batch(sizes, dtype, seq_lens, query_len, layers=2, tree=tree)
    held_model, held_batch = reference.moved((model, batch), device)
    if reason := FusedDecoder.unsupported_reason(held_model):
        raise Skipped(f"Engines do not use it here: {reason}.")
    fused = FusedDecoder(held_model)
    hidden_states, tapped = fused(held_batch)
    expected, stream = reference.decoder(model, batch, sees)
    for ours, theirs in zip([hidden_states, *tapped], [expected, *stream], strict=True):
        reference.assert_near(ours, theirs, dtype, roundings=3)
    return fused, held_batch, hidden_states


@check(_BREAKS, _AVOID)
def chains(device: torch.device) -> None:
    check_pass(device, models.ODD, torch.bfloat16, [70, 0, 11], 2, tree=False)


@check(_BREAKS, _AVOID)
def trees(device: torch.device) -> None:
    sizes = models.ODD._replace(qk_norm=True)
    check_pass(device, sizes, torch.float16, [70, 0, 11], 11, tree=True)
