"""torch_npu's profiler, which logs its own failures and raises none."""

import ctypes
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from vllm.config import ProfilerConfig

from vllm_accel.backends.base import current_backend
from vllm_accel.selftest.compare import capture, expect
from vllm_accel.selftest.registry import Skipped, check


@check("profiling", "leave --profiler-config out")
def records_a_graph(device: torch.device) -> None:
    try:
        ctypes.CDLL("libascend_hal.so")
    except OSError as error:
        raise Skipped(f"The profiler needs the driver's library ({error}).") from None
    values = torch.ones(64, 64, device=device)
    graph, _ = capture(lambda: values @ values)
    with TemporaryDirectory() as folder:
        config = ProfilerConfig(profiler="torch", torch_profiler_dir=folder)
        profiler = current_backend().new_profiler(config)
        profiler.start()
        with profiler.annotate_context_manager("replay"):
            graph.replay()
        profiler.stop()
        for side, pattern in (("host", "*/FRAMEWORK/*"), ("device", "*/PROF_*/device_*")):
            expect(any(Path(folder).glob(pattern)), f"The trace has nothing from the {side}.")
