"""The fused target pass, over two random layers."""

import torch

from vllm_accel.backends.cuda.fused.decoder import FusedDecoder
from vllm_accel.backends.fused_pass import Attention, DecodeBatch
from vllm_accel.selftest.compare import expect
from vllm_accel.selftest.cuda import decoder, models, reference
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
    layers = sum(isinstance(layer.mixer, Attention) for layer in model.layers)
    batch, sees = models.make_batch(sizes, dtype, seq_lens, query_len, layers, tree)
    held_model, held_batch = reference.moved((model, batch), device)
    if reason := FusedDecoder.unsupported_reason(held_model):
        raise Skipped(f"Engines do not use it here: {reason}.")
    fused = FusedDecoder(held_model)
    hidden_states, tapped = fused(held_batch)
    expected, stream = decoder.forward(model, batch, sees)
    real = (batch.seq_lens > 0).repeat_interleave(query_len)
    for ours, theirs in zip([hidden_states, *tapped], [expected, *stream], strict=True):
        expect(bool(ours.isfinite().all()), "A result is not finite.")
        ours, theirs = ours.cpu()[real], theirs[real]
        # A 16-bit rounding tips some values to the next FP8 value, which is a sixteenth away.
        if sizes.fp8 or sizes.fp8_cache:
            reference.assert_near(ours, theirs, decoder.FP8, roundings=1)
        else:
            reference.assert_near(ours, theirs, dtype, roundings=3)
    return fused, held_batch, hidden_states


@check(_BREAKS, _AVOID)
def chains(device: torch.device) -> None:
    check_pass(device, models.ODD, torch.bfloat16, [70, 0, 11], 2, tree=False)


@check(_BREAKS, _AVOID)
def trees(device: torch.device) -> None:
    sizes = models.ODD._replace(qk_norm=True)
    check_pass(device, sizes, torch.float16, [70, 0, 11], 11, tree=True)


@check(_BREAKS, _AVOID)
def fp8_weights_and_cache(device: torch.device) -> None:
    sizes = models.ODD_FP8._replace(fp8="channel", fp8_cache=True)
    check_pass(device, sizes, torch.bfloat16, [70, 0, 11], 2, tree=False)


@check(_BREAKS, _AVOID)
def hybrid_experts(device: torch.device) -> None:
    # Every token takes every expert, so that no near tie can part the two results.
    sizes = models.ODD_EXPERTS._replace(fp8="block", experts=3, hybrid=True)
    check_pass(device, sizes, torch.bfloat16, [70, 0, 11], 2, tree=False)


@check(_BREAKS, _AVOID)
def hybrid_without_drafts(device: torch.device) -> None:
    sizes = models.ODD_EXPERTS._replace(fp8="block", experts=3, hybrid=True)
    check_pass(device, sizes, torch.bfloat16, [70, 0, 11], 1, tree=False)


@check(_BREAKS, "pass --no-use-replayssm")
def hybrid_with_replayssm(device: torch.device) -> None:
    sizes = models.ODD._replace(heads=4, hybrid=True, ring=True)
    check_pass(device, sizes, torch.bfloat16, [70, 0, 11], 3, tree=False)
