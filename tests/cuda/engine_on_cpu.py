"""A whole CUDA engine on CPU tensors, for the checks of tests/device.

A replay calls the captured function again. So it shows what a graph reads and computes, but not
what a real capture would refuse, nor any race.
"""

import os
import sys
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import torch

from tests.device.conftest import Device
from tests.device.kit import checks, lean, processes
from tests.device.kit.engine import Engine

DEVICE = Device("cuda", simulated=False)
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_PLUGINS": "",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}
ARGUMENTS = {
    "max_num_seqs": 2,
    "max_model_len": 256,
    "max_num_batched_tokens": 32,
    "num_gpu_blocks_override": 24,
    "kv_cache_memory_bytes": 16 << 20,
    "gpu_memory_utilization": 0.001,
    "enable_extensible_kv_cache": False,
    "kernel_config": {"enable_jit_warmup": False},
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "custom_ops": ["none"],
        "decode_cudagraph_capture_request_sizes": [2],
    },
}


class Card(NamedTuple):
    capability: tuple[int, int]
    has_cubins: bool = True  # FlashInfer's


class EngineOnCpu(Engine):
    def __init__(self, setup, card, folder):
        self.card = card
        setup = replace(setup, arguments=ARGUMENTS | setup.arguments, mixed=checks.EAGER)
        super().__init__(setup, DEVICE, folder, folder / "engine.log")

    def start(self):
        with mock.patch.dict(os.environ, ENVIRONMENT | self.device.environment):
            self._process.submit(_pose, self.card).result()
        super().start()


class _FourBits:
    """Triton's interpreter cannot run the lean drafter's kernel."""

    unsupported_reason = staticmethod(lambda *_: None)

    def __init__(self, weight, sensitive=False):
        self.bits = 8 if sensitive else 4
        self._weight = torch.zeros(weight.shape)
        self.load(weight)

    def load(self, weight, first_row=0):
        rows = slice(first_row, first_row + len(weight))
        self._weight[rows] = lean.rounded(weight, DEVICE, self.bits)

    def choose_row_limit(self, _original):
        return 64

    def __call__(self, x, _original=None):
        return (x.float() @ self._weight.T).to(x.dtype)


def _pose(card):
    """In the engine's process."""
    from tests.cuda import runner_on_cpu  # isort: skip  (It must come before vLLM.)

    from vllm.platforms.interface import DeviceCapability, Platform
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from tests.cuda import flashinfer_on_cpu
    from vllm_accel.backends import timing
    from vllm_accel.backends.cuda import CudaBackend
    from vllm_accel.round import capture
    from vllm_accel.worker.v2.worker import AccelWorker

    runner_on_cpu.mend_interpreter()
    _interpret_prompt_kernels()
    processes.shorten_start()
    platform, capability = runner_on_cpu.AdaOnCpu, DeviceCapability(*card.capability)
    platform.get_device_capability = classmethod(lambda *_, **__: capability)
    platform.is_arch_support_pdl = platform.is_integrated_gpu = classmethod(lambda *_: False)
    platform.get_default_ir_op_priority = Platform.get_default_ir_op_priority  # torch's own
    torch.cpu.get_device_name = lambda _: "a CPU"
    torch.accelerator.memory_allocated = torch.accelerator.memory_reserved = lambda *_: 0
    torch.accelerator.memory_stats = lambda *_: {}
    # Our worker opens it as it does a device that vLLM does not know.
    unknown = replace(CudaBackend.capabilities, known_to_vllm=False)
    opened_as = mock.patch.object(CudaBackend, "capabilities", unknown)
    AccelWorker.init_device = opened_as(AccelWorker.init_device)
    CudaBackend.open_device = lambda *_: torch.device("cpu")
    gpu_worker.kernel_warmup = gpu_worker.warmup_kernels = lambda *_, **__: None
    GPUModelRunner._dummy_sampler_run = lambda *_, **__: None  # Its top-k kernel needs a GPU.
    sys.modules["vllm.device_allocator.cumem"] = mock.Mock()
    timing.time_from_graphs = lambda *_: (2, 1)
    capture.RoundGraphs.measure_costs = lambda graphs: {
        shape.drafts: [(shape.rows, 1.0)] for shape in graphs.target.shapes()
    }
    flashinfer_on_cpu.install(card.has_cubins)
    _experts_in_torch()
    CudaBackend.low_precision_matmul = lambda _: _FourBits
    _replay_by_calling()


def _interpret_prompt_kernels():
    """Gated DeltaNet's tune themselves, use aliases, and have a grid that writes its arguments."""
    import triton.language as tl
    from triton.runtime import autotuner, interpreter
    from vllm.third_party.flash_linear_attention.ops import (
        chunk_delta_h,
        chunk_o,
        chunk_scaled_dot_kkt,
    )

    for module in (chunk_delta_h, chunk_o, chunk_scaled_dot_kkt):
        module.exp = lambda x: tl.exp(x)

    stock = interpreter.GridExecutor.__init__

    def init(executor, kernel, names, grid, *rest):
        on_a_copy = (lambda arguments: grid(dict(arguments))) if callable(grid) else grid
        stock(executor, kernel, names, on_a_copy, *rest)

    interpreter.GridExecutor.__init__ = init
    autotuner.Autotuner.prune_configs = lambda tuner, _: tuner.configs[:1]
    autotuner.Autotuner._bench = lambda *_, **__: [0.0]


def _experts_in_torch():
    """vLLM's own need a GPU."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.fused_moe.router import fused_topk_router

    def route(gating_output, topk, **_):
        logits, chosen = gating_output.float().topk(topk)
        return logits.softmax(-1), chosen.int(), None

    def apply(experts, x, topk_weights, topk_ids, **_):
        first, second = (each[topk_ids].float() for each in (experts.w13_weight, experts.w2_weight))
        gate, up = torch.einsum("tkoi,ti->tko", first, x.float()).chunk(2, -1)
        gated = torch.nn.functional.silu(gate) * up
        return torch.einsum("tk,tkoi,tki->to", topk_weights, second, gated).to(x.dtype)

    fused_topk_router.fused_topk, RoutedExperts.forward_modular = route, apply


def _replay_by_calling():
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    from vllm_accel.observability.counters import StepCounters

    def capture(manager, create_forward_fn, *_):
        """Nothing runs until its first replay, as most graphs have none."""
        for mode, descs in manager._capture_descs.items():
            for desc in descs:
                manager.graphs[desc] = mock.Mock(replay=in_a_graph(create_forward_fn(desc), mode))
            if manager.role == "target":  # vLLM makes its output buffers in the widest pass.
                manager.graphs[descs[0]].replay()
        manager._graphs_captured, manager.capture_stream = True, None

    def in_a_graph(forward, mode):
        @mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True)
        @mock.patch.object(StepCounters, "step", lambda *_: None)
        def replay():
            forward(mode)

        return replay

    CudaGraphManager.capture = capture
