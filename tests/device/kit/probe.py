"""A worker extension: what the tests ask of a live server's engine, through /collective_rpc."""

import faulthandler
import gc
import os
import signal
import sys
from copy import deepcopy
from itertools import cycle
from unittest.mock import patch

import torch

from tests.device.kit import doctor

SHORTAGE = "ACCEL_TEST_SHORTAGE"


def _run_short(resource, role):
    """Have the device itself refuse, inside the first capture of `role`."""
    from vllm_accel.compilation.manager import RoleGraphManager
    from vllm_accel.simulator import control

    capture = RoleGraphManager.capture_unmeasured

    def capture_starved(manager, create_forward_fn, *args):
        def create_starved_fn(desc):
            def starved(mode):
                if mode and resource == "memory":  # more than any device has, so none is taken
                    torch.empty(1 << 40, dtype=torch.uint8, device=manager.device)
                forward(mode)

            forward = create_forward_fn(desc)
            return starved

        if not manager.role.startswith(role):
            return capture(manager, create_forward_fn, *args)
        if resource == "streams":
            control.configure(stream_quota=control.counters().live_streams + 1)
        return capture(manager, create_starved_fn, *args)

    RoleGraphManager.capture_unmeasured = capture_starved


class Probe:
    def init_worker_extension(self):
        self._probe_config = deepcopy(self.vllm_config)  # before the worker writes what it finds
        if shortage := os.getenv(SHORTAGE):
            _run_short(*shortage.split(":"))

    def probe_process(self):
        """The engine's pid. From now on SIGUSR1 logs where its threads are."""
        faulthandler.register(signal.SIGUSR1)
        return {"pid": os.getpid()}

    def probe_gains(self):
        return doctor.judged(self._probe_config)

    def probe_memory(self):
        gc.collect()
        torch.accelerator.synchronize()
        return {
            "device bytes in tensors": torch.accelerator.memory_allocated(),
            "device bytes reserved": torch.accelerator.memory_reserved(),
            "engine Python objects": sys.getallocatedblocks(),
        }

    def probe_depths(self, *depths):
        """Take each step's depth or tree size from `depths` in turn. With none, `auto` chooses."""
        from vllm_accel.scheduling.policy import DepthPolicy
        from vllm_accel.scheduling.shape import DraftShape

        def choose(policy, *_):
            nodes = next(script)
            return DraftShape(min(nodes, policy.max_depth), nodes)

        if held := self.__dict__.pop("_probe_patch", None):
            held.stop()
        if depths:
            script = cycle(map(int, depths))
            self._probe_patch = patch.object(DepthPolicy, "choose", choose)
            self._probe_patch.start()
