"""A whole CUDA engine on CPU tensors, for the checks of tests/device.

A replay calls the captured function again. So it shows what a graph reads and computes, but not
what a real capture would refuse, nor any race.
"""

import os
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import torch

from tests.device.conftest import Device
from tests.device.kit import checks, processes
from tests.device.kit.engine import Engine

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
        super().__init__(setup, Device("cuda", simulated=False), folder, folder / "engine.log")

    def start(self):
        with mock.patch.dict(os.environ, ENVIRONMENT | self.device.environment):
            self._process.submit(_pose, self.card).result()
        super().start()


def _pose(card):
    """In the engine's process."""
    from tests.cuda import runner_on_cpu  # isort: skip  (It must come before vLLM.)

    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.worker import gpu_worker

    from tests.cuda import flashinfer_on_cpu
    from vllm_accel.backends import timing
    from vllm_accel.backends.cuda import CudaBackend
    from vllm_accel.round import capture

    runner_on_cpu.mend_interpreter()
    processes.shorten_start()
    platform, capability = runner_on_cpu.AdaOnCpu, DeviceCapability(*card.capability)
    platform.get_device_capability = classmethod(lambda *_, **__: capability)
    platform.is_arch_support_pdl = classmethod(lambda _: False)
    torch.cpu.get_device_name = lambda _: "a CPU"
    torch.accelerator.memory_allocated = torch.accelerator.memory_reserved = lambda *_: 0
    torch.accelerator.memory_stats = lambda *_: {}
    # As for any device that vLLM does not know, our worker then opens it.
    CudaBackend.capabilities = replace(CudaBackend.capabilities, known_to_vllm=False)
    CudaBackend.open_device = lambda *_: torch.device("cpu")
    gpu_worker.kernel_warmup = gpu_worker.warmup_kernels = lambda *_, **__: None
    timing.time_from_graphs = lambda *_: (2, 1)
    capture.RoundGraphs.measure_costs = lambda _: {}
    flashinfer_on_cpu.install(card.has_cubins)
    _replay_by_calling()


def _replay_by_calling():
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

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
        def replay():
            forward(mode)

        return replay

    CudaGraphManager.capture = capture
