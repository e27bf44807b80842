"""Times one Gated DeltaNet layer's recurrent step from a CUDA graph, with and without ReplaySSM.

python benchmarks/replayssm.py --requests 1,8,64,512 --depths 0,1,3,5
TRITON_INTERPRET=1 python benchmarks/replayssm.py --heads 1,2,64 --requests 2 --depths 0,2

A step is the recurrence and the gated norm. The convolution is the same on both sides, and is left
out. The columns are microseconds a layer:

  states   a state for each draft, in vLLM's fused kernel
  append   ReplaySSM in our kernel, in a step that only adds to the ring
  flush    the same, in a step that also writes the state
  stock    both again in vLLM's kernel, sized for this depth as it is at a fixed one
  idle     the prefix cache's launch, in a step in which no request fills a block

`error` is the largest difference between `states` and ours, relative to the largest output.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn
from vllm.platforms import current_platform
from vllm.third_party.flash_linear_attention.ops.layernorm_guard import layer_norm_fwd
from vllm.triton_utils import triton

from vllm_accel.backends.cuda.delta_rule import replayssm_verify
from vllm_accel.backends.timing import time_from_graphs

INTERPRETED = triton.knobs.runtime.interpret
# The layers' states together are more than the L2 cache holds, so each is read from memory.
COLD_BYTES, MOST_LAYERS = 128 << 20, 64


class Layer:
    """Random inputs and states for `rows` requests. Block 0 is the null block."""

    def __init__(self, args: argparse.Namespace, rows: int, query_len: int) -> None:
        key_heads, heads, size = args.heads
        tokens, ring = rows * query_len, args.buffer_len + 1 + max(args.depths)
        self.args, self.rows, self.scale = args, rows, size**-0.5
        widths = [(2 * key_heads + heads) * size, heads * size]
        self.qkv, self.gate = torch.randn(tokens, sum(widths)).bfloat16().split(widths, 1)
        self.b, self.a = torch.randn(tokens, 2 * heads).bfloat16().chunk(2, 1)
        self.log_rate, self.bias = torch.linspace(-4, -2, heads), torch.zeros(heads).bfloat16()
        self.norm = torch.ones(size).bfloat16()
        self.out = torch.empty(tokens, heads, size).bfloat16()
        self.starts = torch.arange(0, tokens + 1, query_len, dtype=torch.int32)
        self.accepted = torch.ones(rows, dtype=torch.int32)
        # [rows, query_len] A block for each token. ReplaySSM uses the first column.
        self.blocks = (1 + torch.arange(rows)[:, None] + rows * torch.arange(query_len)).int()
        self.state = torch.randn(1 + tokens, heads, size, size).mul_(0.1)
        self.rings = [
            torch.zeros(1 + rows, *shape)
            for shape in ((heads, ring, size), (key_heads, ring, size), (heads, ring))
        ]
        self.ring_start = torch.zeros(1 + rows, dtype=torch.int32)
        self.half_full = self.ring_start + min(args.buffer_len // 2, args.buffer_len - query_len)
        self.full = self.ring_start + args.buffer_len

    def with_states(self) -> None:
        _fused_kernel()(
            mixed_qkv=self.qkv,
            a=self.a,
            b=self.b,
            A_log=self.log_rate,
            dt_bias=self.bias,
            state_indices=self.blocks,
            cu_seqlens=self.starts,
            num_accepted_tokens=self.accepted,
            state=self.state,
            output_gate=self.gate.unflatten(1, self.out.shape[1:]),
            norm_weight=self.norm,
            out=self.out,
            scale=self.scale,
            norm_eps=1e-6,
            output_gate_activation="silu",
        )

    def with_ring(self, verify: Callable[..., None], flush: bool = False) -> None:
        verify(
            self.qkv,
            self.a,
            self.b,
            self.log_rate,
            self.bias,
            self.state,
            *self.rings,
            self.ring_start,
            self.full if flush else self.half_full,
            self.blocks[:, 0],
            self.starts,
            self.out,
            max_query_len=self.blocks.shape[1],
            logical_window=self.args.buffer_len,
            scale=self.scale,
        )
        flat, (heads, size) = self.out.flatten(1), self.out.shape[1:]
        weight = self.norm.expand(heads, size)
        layer_norm_fwd(
            flat, weight, None, 1e-6, z=self.gate, out=flat, group_size=size, is_rms_norm=True
        )

    def idle_launch(self) -> Callable[[], None]:
        """With no active request, the kernel reads none of its other tables."""
        key_heads, heads, size = self.args.heads
        nobody = torch.full((self.rows,), -1, dtype=torch.int32)
        return partial(
            gdn.gdn_replayssm_materialize,
            *[torch.zeros(1, dtype=torch.int64)] * 8,
            *[nobody[None]] * 2,
            *[nobody] * 3,
            num_reqs=self.rows,
            state_dtype=torch.float32,
            ring_dtype=torch.float32,
            num_k_heads=key_heads,
            num_v_heads=heads,
            head_k_dim=size,
            head_v_dim=size,
            ring_buffer_len=self.rings[0].shape[2],
        )


def _fused_kernel() -> Callable[..., object]:
    if not INTERPRETED:
        return gdn.fused_mtp_decode_impl()
    from vllm.third_party.flash_linear_attention.ops import fused_gdn_decode_post_conv_mtp as port

    return port.fused_gdn_decode_post_conv_mtp_triton


def _microseconds(steps: list[Callable[[], None]]) -> float:
    def run() -> None:
        for step in steps:
            step()

    start = time.perf_counter()
    run()  # On a GPU this compiles.
    seconds = time.perf_counter() - start if INTERPRETED else time_from_graphs(run)[0]
    return seconds * 1e6 / len(steps)


def _error(layer: Layer) -> float:
    """The ring's rows are zeros, so both sides start from the same state."""
    layer.with_ring(replayssm_verify)
    replayed = layer.out.float()
    layer.with_states()
    return float((replayed - layer.out).abs().max() / layer.out.abs().max())


def measure(args: argparse.Namespace, rows: int, depth: int) -> dict[str, float]:
    _, heads, size = args.heads
    count = 1 if INTERPRETED else min(MOST_LAYERS, 1 + COLD_BYTES // (rows * heads * size**2 * 4))
    layers = [Layer(args, rows, depth + 1) for _ in range(count)]

    def time_ring(verify: Callable[..., None], flush: bool) -> float:
        return _microseconds([partial(layer.with_ring, verify, flush) for layer in layers])

    return {
        "error": _error(layers[0]),
        "states": _microseconds([layer.with_states for layer in layers]),
        "append": time_ring(replayssm_verify, flush=False),
        "flush": time_ring(replayssm_verify, flush=True),
        "stock append": time_ring(gdn.gdn_replayssm_verify, flush=False),
        "stock flush": time_ring(gdn.gdn_replayssm_verify, flush=True),
        "idle": _microseconds([layer.idle_launch() for layer in layers]),
    }


def _prepare_interpreter() -> None:
    from vllm_accel.simulator import triton_interpreter

    triton_interpreter.install()  # for bf16
    current_platform.num_compute_units = lambda _device: 1


def main() -> None:
    def numbers(text: str) -> list[int]:
        return [int(each) for each in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = partial(parser.add_argument, type=numbers)
    add("--requests", default="1,8,64,512")
    add("--depths", default="0,1,3,5", help="the deepest is the ceiling")
    add("--heads", default="16,32,128", help="key heads, value heads, size; Qwen3.5-9B's")
    parser.add_argument("--buffer-len", type=int, default=8)
    args = parser.parse_args()
    if not max(args.depths) < min(8, args.buffer_len):
        parser.error("ReplaySSM verifies at most 7 drafts, and fewer than --buffer-len.")
    if INTERPRETED:
        _prepare_interpreter()
    elif not torch.cuda.is_available():
        parser.error("There is no GPU. To check the script without one, set TRITON_INTERPRET=1.")
    print("Interpreted, so no time means anything" if INTERPRETED else torch.cuda.get_device_name())
    with torch.device("cpu" if INTERPRETED else "cuda"):
        for rows in args.requests:
            for depth in args.depths:
                found = measure(args, rows, depth)
                cells = "  ".join(f"{name} {value:.4g}" for name, value in found.items())
                print(f"{rows} requests, depth {depth}:  {cells}", flush=True)


if __name__ == "__main__":
    main()
