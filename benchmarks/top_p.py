"""Times our top-p sampler against vLLM's filter and draw on a GPU, and compares their tokens.

    python benchmarks/top_p.py

Both replay from CUDA graphs, and start from bf16 logits as the fast path does.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from tabulate import tabulate
from triton.testing import do_bench_cudagraph
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.sample.gumbel import apply_temperature, gumbel_sample

from vllm_accel.backends.cuda.top_p import sample_top_p

VOCAB_SIZE = 128_256
ROWS = (4, 32, 256, 1024)
# The logit of the token of rank r is -slope * log(r). At temperature 0.7 and top-p 0.9 these
# slopes leave a few tokens, about a hundred and tens of thousands in the nucleus.
SLOPES = (1.5, 1.0, 0.7)
TEMPERATURE, TOP_P = 0.7, 0.9


class Batch(NamedTuple):
    logits: torch.Tensor  # [rows, VOCAB_SIZE]
    idx_mapping: torch.Tensor  # [rows], as are the rest
    positions: torch.Tensor
    temperature: torch.Tensor
    seeds: torch.Tensor
    top_k: torch.Tensor
    top_p: torch.Tensor


def make_batch(rows: int, slope: float) -> Batch:
    """Rounding to bf16 makes many logits equal, so the draws also show how ties are broken."""
    ranks = torch.randperm(VOCAB_SIZE) + 1
    logits = -slope * ranks.log() + 0.3 * torch.randn(rows, VOCAB_SIZE)
    return Batch(
        logits=logits.bfloat16(),
        idx_mapping=torch.arange(rows),
        positions=torch.arange(rows),
        temperature=torch.full((rows,), TEMPERATURE),
        seeds=torch.randint(-(2**62), 2**62, (rows,)),
        top_k=torch.full((rows,), VOCAB_SIZE, dtype=torch.int32),
        top_p=torch.full((rows,), TOP_P),
    )


def draw_as_vllm(batch: Batch) -> torch.Tensor:
    logits = batch.logits.float()
    apply_temperature(logits, batch.idx_mapping, batch.temperature)
    return gumbel_sample(
        apply_top_k_top_p(logits, None, batch.top_p),
        batch.idx_mapping,
        batch.temperature,
        batch.seeds,
        batch.positions,
        apply_temperature=False,
        is_drafting=False,
    )


def draw_as_ours(batch: Batch) -> torch.Tensor:
    return sample_top_p(**batch._asdict(), scaled=False)


def replayed(draw: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, float]:
    """The tokens that a replay draws, and its microseconds."""
    draw()  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = draw()
    graph.replay()
    torch.cuda.synchronize()
    return tokens.clone(), 1000 * do_bench_cudagraph(draw, rep=5)


def main() -> None:
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    table = []
    for slope, rows in product(SLOPES, ROWS):
        batch = make_batch(rows, slope)
        vllm_tokens, vllm_us = replayed(partial(draw_as_vllm, batch))
        our_tokens, our_us = replayed(partial(draw_as_ours, batch))
        differing = int((vllm_tokens != our_tokens).sum())
        table.append((slope, rows, vllm_us, our_us, vllm_us / our_us, differing))
    print(torch.cuda.get_device_name())
    headers = ("slope", "rows", "vLLM, us", "ours, us", "ratio", "draws that differ")
    print(tabulate(table, headers, floatfmt=".1f"))


if __name__ == "__main__":
    main()
