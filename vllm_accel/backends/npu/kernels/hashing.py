"""The steps of vLLM's MurmurHash3 that shift right. They give vLLM's bits on Ascend too.

Huawei's compiler copies the sign bit into a shifted unsigned vector. vLLM's Gumbel noise then
comes from only half of its range, and the likeliest token is drawn too often.
"""

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import murmur3_hash32

_TWO_TO_MINUS_16 = tl.constexpr(2.0**-16)
_TWO_TO_MINUS_32 = tl.constexpr(2.0**-32)


@triton.jit
def _shift_right(word: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    return (word >> bits) & (0xFFFFFFFF >> bits)


@triton.jit
def rotate_left(word: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    return (word << bits) | _shift_right(word, 32 - bits)


@triton.jit
def finalize(word: tl.tensor) -> tl.tensor:
    word = (word ^ _shift_right(word, 16)) * 0x85EBCA6B
    word = (word ^ _shift_right(word, 13)) * 0xC2B2AE35
    return word ^ _shift_right(word, 16)


@triton.jit
def uniform(seed: tl.tensor, pos: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """(hash + 0.5) / 2**32. Each half of the hash converts to float32 exactly."""
    word = murmur3_hash32(seed, pos, offset)
    high = _shift_right(word, 16).to(tl.int32).to(tl.float32)
    low = (word & 0xFFFF).to(tl.int32).to(tl.float32)
    return high * _TWO_TO_MINUS_16 + (low + 0.5) * _TWO_TO_MINUS_32
