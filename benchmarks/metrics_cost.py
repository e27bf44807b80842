"""What the metrics cost: `python benchmarks/metrics_cost.py [MODEL]`, from the checkout's root.

One engine makes the same reply with its counters on and off in turn. With them on it is also
asked for its series after each reply, where a server asks every ten seconds. The model is a
small one, because its rounds are the shortest.
"""

import os
import sys
import time
from statistics import median

# The engine stays in this process, so that its counters can be reached.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

from vllm import LLM, SamplingParams

TURNS = 25


def start(model: str) -> LLM:
    head = {"method": "eagle", "model": "examples/smollm2-eagle", "lookup": True}
    return LLM(
        model,
        speculative_config={**head, "num_speculative_tokens": 3},
        max_num_seqs=1,
        max_model_len=1024,
        kv_cache_memory_bytes=256 << 20,
        gpu_memory_utilization=0.01,
    )


def time_reply(llm: LLM, counted: bool) -> float:
    llm.collective_rpc(lambda worker: setattr(worker.model_runner.counters, "_serving", counted))
    sampling = SamplingParams(temperature=0, max_tokens=256, ignore_eos=True)
    began = time.perf_counter()
    llm.generate("Why is the sky blue?", sampling, use_tqdm=False)
    if counted:
        llm.collective_rpc("accel_metrics")
    return time.perf_counter() - began


def measure(llm: LLM) -> None:
    time_reply(llm, counted=True)
    ratios = []
    for turn in range(TURNS):
        seconds = {on: time_reply(llm, on) for on in (turn % 2 == 0, turn % 2 == 1)}
        ratios.append(seconds[True] / seconds[False] - 1)
    print(f"Metrics add {median(ratios):.2%} (from {min(ratios):.2%} to {max(ratios):.2%}).")


if __name__ == "__main__":
    measure(start(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"))
