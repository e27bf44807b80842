"""Where engines' processes come from. On the simulator, starting Python is half of an engine."""

import gc
import multiprocessing
import os
from functools import partialmethod
from multiprocessing import forkserver
from unittest.mock import patch

# test_server.py still starts an engine as a user does, with vLLM's own order of imports.
IMPORTED_ONCE = [
    "tests.device.kit.host",
    "vllm.entrypoints.llm",
    "vllm.compilation.backends",
    "vllm_accel.worker.v2.worker",
    "vllm_accel.worker.v2.model_runner",
    "vllm.entrypoints.common.cli_args",
]


def context(device):
    """Simulated engines are forked from a process that has imported vLLM and opened no device."""
    if not device.simulated:
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(IMPORTED_ONCE)
    with patch.dict(os.environ, device.environment):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def shorten_start():
    """In a simulated engine's process, once vLLM is imported."""
    from vllm.distributed.device_communicators import shm_broadcast
    from vllm.model_executor.models import registry

    # vLLM would import itself again, in a new process, for each architecture.
    registry._run_in_subprocess = lambda inspect: inspect()
    # A process that waits for a rank would spin for a second, on a core that the rank needs.
    spin = shm_broadcast.SpinCondition
    spin.__init__ = partialmethod(spin.__init__, busy_loop_s=0)
    # vLLM also collects garbage some twenty times, each time walking all that the imports made.
    # Only that stays frozen, so the engine's own garbage is still found.
    gc.freeze()
    gc.freeze = gc.unfreeze = lambda: None
