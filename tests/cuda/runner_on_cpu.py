"""vLLM's real model runner on CPU tensors, with its Triton attention in the interpreter.

It patches torch and vLLM for good, so test_fused_target.py runs it as a script.
"""

# ruff: noqa: E402
import contextlib
import json
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch

for library in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
    sys.modules[f"vllm.{library}"] = ModuleType(library)
sys.modules["vllm.compilation.backends"] = mock.Mock()  # Its passes need those libraries.
for op in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
    setattr(torch.ops._C, f"cutlass_{op}", lambda capability: False)
torch.ops._C.silu_and_mul = None
torch.cuda.get_device_capability = lambda *_: (8, 0)
torch.cuda.CUDAGraph = mock.Mock
torch.cuda.graph = mock.MagicMock()  # A capture then simply runs.

import vllm.platforms
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability

from vllm_accel.backends.cuda import CudaBackend, hardware
from vllm_accel.platform.base import AccelPlatform


class AmpereOnCpu(AccelPlatform, NonNvmlCudaPlatform):
    device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
    device_backend = classmethod(lambda _: CudaBackend())
    get_device_capability = classmethod(lambda *_, **__: DeviceCapability(8, 0))
    get_device_name = classmethod(lambda *_: "NVIDIA A100")
    get_device_total_memory = classmethod(lambda *_: 80 << 30)
    get_current_memory_usage = classmethod(lambda *_: 0)
    num_compute_units = classmethod(lambda *_: 8)
    import_kernels = classmethod(lambda _: None)
    is_pin_memory_available = classmethod(lambda _: False)
    graph_pool_handle = classmethod(lambda _: None)


vllm.platforms._current_platform = AmpereOnCpu()
hardware.describe = lambda _: hardware.Gpu(80, 1, 163 * 1024)

import vllm.v1.worker.cpu.shm  # vLLM's own stand-ins for streams and events
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.v1.worker.gpu.cudagraph_utils import _init_minimal_kv_cache_for_profiling
from vllm.v1.worker.workspace import init_workspace_manager

from tests.device.kit.models import Models
from tests.device.kit.targets import Recipe
from vllm_accel.backends import timing
from vllm_accel.config.gains import GRAPHS_OFF
from vllm_accel.simulator import triton_interpreter
from vllm_accel.target import dense_model, shapes
from vllm_accel.target.target import FusedTarget
from vllm_accel.worker.v2 import model_runner


@contextlib.contextmanager
def started(folder, family, window=None):
    """A runner with its weights and a small KV cache, and with graphs for 1 and 2 requests."""
    Models(Recipe(family, head_size=32, hidden_size=64, window=window)).save(folder / family)
    config = EngineArgs(
        model=str(folder / family / "target"),
        max_model_len=48,
        max_num_seqs=2,
        max_num_batched_tokens=8,
        attention_backend="TRITON_ATTN",
        enable_extensible_kv_cache=False,
        compilation_config={
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "custom_ops": ["none"],
        },
    ).create_engine_config()
    config.cache_config.kv_cache_layout = "LBNHC"
    with set_current_vllm_config(config), torch.inference_mode():
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        runner = model_runner.AccelModelRunner(config, torch.device("cpu"))
        runner.load_model()
        _init_minimal_kv_cache_for_profiling(runner)
        runner.model.set_aux_hidden_state_layers((0, 2))
        runner.use_aux_hidden_state_outputs = True
        yield runner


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


def tried(runner, query_len=3):
    fused = FusedTarget(runner, CudaBackend())
    with mock.patch.object(timing, "time_from_graphs", return_value=(2, 1)):
        fused.choose([(1, query_len)])
    return outcome(fused)


def main(folder):
    triton_interpreter.install()  # for bf16
    init_workspace_manager(torch.device("cpu"))
    found = {}
    with started(folder, "qwen2", window=24) as runner:
        found["qwen2"] = captured(runner)
    with started(folder, "qwen3") as runner:
        found["qwen3"] = tried(runner)
        rotations = dense_model._rotations
        with mock.patch.object(dense_model, "_rotations", lambda *a: rotations(*a)[1:]):
            found["wrong positions"] = tried(runner, query_len=1)
        with mock.patch.object(runner.model.model.layers[1].mlp.down_proj, "quant_method"):
            found["quantised"] = tried(runner)
        runner.vllm_config.additional_config = {"vllm_accel": {"fused_target": False}}
        found["switched off"] = tried(runner)
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
