"""vLLM's real model runner on CPU tensors, with its Triton attention in the interpreter.

It patches torch and vLLM for good, so test_fused_target.py runs it as a script.
"""

# ruff: noqa: E402
import contextlib
import itertools
import json
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

for library in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
    sys.modules[f"vllm.{library}"] = ModuleType(library)
sys.modules["vllm.compilation.backends"] = mock.MagicMock()  # Its passes need those libraries.
sys.modules["flashinfer"] = None
for op in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
    setattr(torch.ops._C, f"cutlass_{op}", lambda capability: True)
torch.ops._C.silu_and_mul = None
torch.ops._C.static_scaled_fp8_quant = lambda out, x, scale, _: out.copy_(x / scale)
torch.cuda.get_device_capability = lambda *_: (8, 9)
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.CUDAGraph = mock.Mock
torch.cuda.graph = mock.MagicMock()  # A capture then simply runs.

import vllm.platforms
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability

from vllm_accel.backends.cuda import CudaBackend, hardware
from vllm_accel.platform.base import AccelPlatform


class AdaOnCpu(AccelPlatform, NonNvmlCudaPlatform):
    device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
    device_backend = classmethod(lambda _: CudaBackend())
    get_device_capability = classmethod(lambda *_, **__: DeviceCapability(8, 9))
    get_device_name = classmethod(lambda *_: "NVIDIA L40S")
    get_device_total_memory = classmethod(lambda *_: 80 << 30)
    get_current_memory_usage = classmethod(lambda *_: 0)
    num_compute_units = classmethod(lambda *_: 8)
    import_kernels = classmethod(lambda _: None)
    is_pin_memory_available = classmethod(lambda _: False)
    graph_pool_handle = classmethod(lambda _: None)


vllm.platforms._current_platform = AdaOnCpu()
hardware.describe = lambda _: hardware.Gpu(89, 1, 163 * 1024)

import vllm.v1.worker.cpu.shm  # vLLM's own stand-ins for streams and events
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn
from vllm.third_party.flash_linear_attention.ops import fused_recurrent
from vllm.v1.worker.gpu.cudagraph_utils import _init_minimal_kv_cache_for_profiling
from vllm.v1.worker.workspace import init_workspace_manager

from tests.cuda.conftest import convert_by_torch
from tests.device.kit.models import Models
from tests.device.kit.targets import Recipe
from vllm_accel.backends import timing
from vllm_accel.backends.fused_pass import Rotary
from vllm_accel.config.gains import GRAPHS_OFF
from vllm_accel.selftest.cuda import decoder, models
from vllm_accel.simulator import triton_interpreter
from vllm_accel.target import families, shapes
from vllm_accel.target.target import FusedTarget
from vllm_accel.worker.v2 import model_runner

SMALL = {"head_size": 32, "hidden_size": 64}
HYBRID = {"recurrent_layers": 1, "recurrent_heads": (1, 2), "recurrent_head_size": 32}


@contextlib.contextmanager
def started(folder, recipe, overrides=None, **arguments):
    """A runner with its weights and a small KV cache, and with graphs for 1 and 2 requests."""
    own, reference = Path(tempfile.mkdtemp(dir=folder)), Models(recipe)
    reference.save(own)
    settings = own / "target/config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | (overrides or {})))
    config = EngineArgs(
        model=str(own / "target"),
        max_model_len=2048 if overrides else 48,
        max_num_seqs=2,
        max_num_batched_tokens=8,
        attention_backend="TRITON_ATTN",
        moe_backend="triton",
        enable_prefix_caching=False,
        enable_extensible_kv_cache=False,
        compilation_config={
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "custom_ops": ["none"],
        },
        **arguments,
    ).create_engine_config()
    config.cache_config.kv_cache_layout = "LBNHC"
    with set_current_vllm_config(config), torch.inference_mode():
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        destroy_model_parallel()  # Only an MoE model gets an expert group.
        ensure_model_parallel_initialized(1, 1)
        runner = model_runner.AccelModelRunner(config, torch.device("cpu"))
        runner.load_model()
        vllm.platforms.current_platform.update_block_size_for_backend(config)
        _init_minimal_kv_cache_for_profiling(runner)
        if not recipe.drafter:
            runner.model.set_aux_hidden_state_layers((0, 2))
            runner.use_aux_hidden_state_outputs = True
        yield runner, reference.drafter or reference.target


def outcome(fused):
    return {"line": fused.describe(), "shapes": fused.report()}


def captured(runner):
    """Capture the target's graphs. The fused pass is said to be faster for one request only."""
    fused, layer = runner.fused_target, runner.model.model.layers[0].self_attn.attn
    cache = layer.kv_cache
    with (
        mock.patch.object(timing, "time_from_graphs", side_effect=[(2, 1), (1, 2)]),
        mock.patch.object(shapes, "_ROWS", (1,)),  # so that each shape has its own trial
        mock.patch.object(model_runner, "obstacle", lambda *_: GRAPHS_OFF),
        mock.patch.object(fused, "forward", wraps=fused.forward) as forward,
    ):
        runner.capture_model()
    return outcome(fused) | {
        "fused_tokens": [len(call.kwargs["positions"]) for call in forward.call_args_list],
        "cache_untouched": layer.kv_cache is cache and not cache.any(),
    }


def tried(runner, rows=1, query_len=3):
    fused = FusedTarget(CudaBackend())
    with mock.patch.object(timing, "time_from_graphs", return_value=(2, 1)):
        fused.choose(runner.engine_parts(), [(rows, query_len)])
    return outcome(fused)


def error_of_reading(runner, target, tokens=9):
    """vLLM's FP8 and expert kernels need a GPU. So what we read of them runs in plain fp32."""
    model, ids = families.read_model(runner.model, 48).model, torch.arange(tokens)
    sizes = models.Sizes(128, 0, 2, 1, model.layers[0].mixer.head_size)
    batch, sees = models.make_batch(sizes, torch.float32, [tokens], tokens, layers=2)
    batch = batch._replace(embeddings=runner.model.embed_input_ids(ids))
    ours, theirs = decoder.forward(model, batch, sees)[0], target.model(ids[None])[0][0]
    return ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median().item()


def error_of_reading_a_drafter(runner, drafter, tokens=9):
    model, inputs = families.read_drafter(runner.speculator.model).model, drafter.embed.weight
    sizes = models.Sizes(128, 0, 2, 1, model.layers[0].mixer.head_size)
    batch, sees = models.make_batch(sizes, torch.float32, [tokens], tokens)
    batch = batch._replace(embeddings=inputs[:tokens])
    ours = decoder.forward(model, batch, sees)[0]
    theirs = drafter.body(inputs_embeds=inputs[None, :tokens], use_cache=False)[0][0]
    return ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median().item()


def scaled_by_position(rotary):
    """As Ministral 3 scales its queries: not at all below some position."""
    forward = rotary.forward

    def scaled(positions, query, key):
        query, key = forward(positions, query, key)
        return query * torch.where(positions < 40, 1, 3)[:, None].to(query.dtype), key

    return mock.patch.object(rotary, "forward", scaled)


def last_token_spoilt(passes):
    """In these of the fused passes, counted from 0."""
    forward, counter = FusedTarget.forward, itertools.count()

    def spoilt(*arguments, **inputs):
        hidden_states, tapped = forward(*arguments, **inputs)
        if next(counter) in passes:
            hidden_states[-1] *= -1
        return hidden_states, tapped

    return mock.patch.object(FusedTarget, "forward", spoilt)


def dense_cases(folder):
    with started(folder, Recipe("qwen2", window=24, **SMALL)) as (runner, _):
        yield "qwen2", captured(runner)
    with started(folder, Recipe("qwen3", **SMALL)) as (runner, _):
        yield "qwen3", tried(runner)
        with last_token_spoilt([0]):
            yield "one unstable token", tried(runner)
        with last_token_spoilt(range(9)):
            yield "one wrong place", tried(runner)
        layer = runner.model.model.layers[1]
        rotary = layer.self_attn.rotary_emb
        with mock.patch.object(
            families, "native_rotary", lambda _: Rotary(rotary.cos_sin_cache[1:])
        ):
            yield "wrong positions", tried(runner, query_len=1)
        with scaled_by_position(rotary):
            yield "scaled late positions", tried(runner, query_len=1)
        with mock.patch.object(layer.mlp.down_proj, "quant_method"):
            yield "quantised", tried(runner)
        with mock.patch.object(families, "_mlp", side_effect=KeyError):
            yield "unreadable", tried(runner)
        runner.vllm_config.additional_config = {"vllm_accel": {"fused_target": False}}
        yield "switched off", tried(runner)
    with started(folder, Recipe("qwen3", **SMALL), kv_cache_dtype="fp8") as (runner, _):
        yield "fp8 cache", tried(runner, rows=2)
    factors = dict.fromkeys(["short_factor", "long_factor"], [1.0] * 16)
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 1024}
    longrope = {"rope_parameters": rope | factors}
    with started(folder, Recipe("qwen3", **SMALL), longrope) as (runner, _):
        yield "longrope", tried(runner)
    named_llama = {"architectures": ["LlamaForCausalLM"]}
    with started(folder, Recipe("ministral3", **SMALL), named_llama) as (runner, _):
        yield "named llama", tried(runner)


def other_cases(folder):
    readings = (
        ("qwen3", "static"),
        ("qwen3_moe", None),
        ("qwen3_moe", "block"),
        ("qwen3_moe", "channel"),
    )
    for family, fp8 in readings:
        with started(folder, Recipe(family, fp8=fp8)) as (runner, target):
            yield f"{family}, {fp8}", error_of_reading(runner, target)
    hybrid = Recipe("qwen3_5_text", head_size=256, hidden_size=64, **HYBRID)
    with started(folder, hybrid, gdn_prefill_backend="triton") as (runner, _):
        yield "qwen3.5", tried(runner, rows=2, query_len=1)
    lookup = {"speculative_config": {"method": "lookup", "num_speculative_tokens": 2}}
    with started(folder, hybrid, gdn_prefill_backend="triton", **lookup) as (runner, _):
        with mock.patch.object(gdn, "gdn_replayssm_verify", wraps=gdn.gdn_replayssm_verify) as ring:
            found = tried(runner, rows=2)
        yield "qwen3.5, ReplaySSM", found | {"ring_steps": ring.call_count}
    recipe = Recipe("qwen3_5_moe_text", "mtp", head_size=256, fp8="block", recurrent_layers=1)
    mtp = {"method": "mtp", "num_speculative_tokens": 1, "lean_drafter": False}
    with started(folder, recipe, gdn_prefill_backend="triton", speculative_config=mtp) as found:
        yield "qwen3.5's drafter, block", error_of_reading_a_drafter(*found)


def mend_interpreter():
    triton_interpreter.install()  # for bf16
    InterpreterBuilder.create_fp_to_fp = convert_by_torch
    fused_recurrent.exp = lambda x: tl.exp(x)  # The interpreter misses an alias of `tl.exp`.


def main(folder):
    mend_interpreter()
    init_workspace_manager(torch.device("cpu"))
    found = dict([*dense_cases(folder), *other_cases(folder)])
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
