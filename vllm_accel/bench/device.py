"""The device that is measured."""

import gc
import time
import timeit
from collections.abc import Callable
from typing import Any

from vllm_accel.bench.memory import GIB
from vllm_accel.bench.results import DeviceInfo, HostSpeed
from vllm_accel.errors import AccelError


class Device:
    """The first visible device of its kind, which is the one that engines take."""

    def __init__(self, kind: str, simulated: bool) -> None:
        import torch

        self._module: Any = getattr(torch, kind, None)
        if self._module is None or not self._module.is_available():
            raise AccelError(
                f"There is no {kind} device. See the plan with --dry-run, or try the command on a "
                "simulated NPU: `vllm-accel simulate -- vllm-accel bench ...`."
            )
        name = self._module.get_device_name(0)
        self.info = DeviceInfo(
            kind=kind,
            name=f"simulated {name} (a CPU, not an NPU)" if simulated else name,
            memory_gib=self._module.mem_get_info(0)[1] / GIB,
            simulated=simulated,
        )

    def free_bytes(self) -> int:
        """Free memory once it holds still: the driver takes a moment to reclaim a process's."""
        free = -1
        for _ in range(50):
            last, free = free, self._module.mem_get_info(0)[0]
            if free == last:
                break
            time.sleep(0.15)
        return free

    def host_speed(self) -> HostSpeed:
        """Stock waits for its host more than we do, so a slow host widens every ratio."""
        import torch

        def best_seconds(work: Callable[[], object], calls: int) -> float:
            return min(timeit.repeat(work, number=calls, repeat=5)) / calls

        tensor = torch.zeros(1, device=self.info.kind)
        return HostSpeed(
            python_loop_ms=1e3 * best_seconds(lambda: sum(i * i for i in range(1_000_000)), 1),
            launch_us=1e6 * best_seconds(tensor.neg_, 500),
        )

    def release(self) -> None:
        """Give back what this process has cached."""
        gc.collect()
        self._module.empty_cache()
