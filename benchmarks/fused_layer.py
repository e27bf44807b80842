"""Times one layer of the fused pass on a GPU, from a graph of random layers. It needs no vLLM.

python benchmarks/fused_layer.py qwen3-30b-a3b-fp8 --batches 1x1,8x1,8x4

Random routers choose independently, so tokens share fewer experts here than in real text.
With drafts, Gated DeltaNet's states have ReplaySSM's ring.
"""

import argparse

import torch

from vllm_accel.backends.cuda.fused.decoder import FusedDecoder
from vllm_accel.backends.timing import time_from_graphs
from vllm_accel.selftest.cuda import models
from vllm_accel.selftest.cuda.reference import moved

SHAPES = {
    "llama-8b": models.LLAMA_8B,
    "llama-8b-fp8": models.LLAMA_8B._replace(fp8="tensor"),
    "qwen3-30b-a3b": models.QWEN3_30B_FP8._replace(fp8=None),
    "qwen3-30b-a3b-fp8": models.QWEN3_30B_FP8,
    "qwen3.5-35b-a3b-fp8": models.QWEN3_5_35B_FP8,
}
# Four layers are more than the L2 cache holds, so each is read from memory every time.
LAYERS, REPEATS, CONTEXT = 4, 6, 1100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--batches", default="1x1,1x4,8x1,8x4", help="requests x tokens")
    args = parser.parse_args()
    sizes, device = SHAPES[args.shape], torch.device("cuda", 0)
    with device:
        model = models.make_model(sizes, torch.bfloat16, (None,) * LAYERS)
    fused = FusedDecoder(model._replace(layers=list(model.layers) * REPEATS))
    print(torch.cuda.get_device_name(device))
    for shape in args.batches.split(","):
        rows, query_len = map(int, shape.split("x"))
        sizes = sizes._replace(ring=query_len > 1)
        batch, _ = models.make_batch(sizes, torch.bfloat16, [CONTEXT] * rows, query_len, LAYERS)
        batch = moved(batch, device)
        batch = batch._replace(caches=[*batch.caches] * REPEATS, states=[*batch.states] * REPEATS)
        fused(batch)
        (seconds,) = time_from_graphs(lambda batch=batch: fused(batch))
        print(f"{shape}: {seconds * 1e6 / (LAYERS * REPEATS):.1f} microseconds a layer")


if __name__ == "__main__":
    main()
