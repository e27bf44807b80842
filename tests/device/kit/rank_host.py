"""An engine whose ranks are processes of vLLM's own executor, driven one step at a time."""

import os
from contextlib import ExitStack
from pathlib import Path

from tests.device.kit import conditions, host, rank_watch
from tests.device.kit.engine import Engine
from tests.device.kit.records import Reply, Run
from vllm_accel.simulator import control

# The other conditions are entered in every worker.
ON_THE_SCHEDULER = {
    conditions.chunks_of,
    conditions.depth_policy,
    conditions.free_blocks,
    conditions.scripted_depths,
}
# Every rank captures every size, so these engines have few.
FEW_GRAPHS = {
    "max_num_seqs": 2,
    "max_num_batched_tokens": 32,
    "compilation_config": {"prefill_cudagraph_capture_token_sizes": [8, 32]},
}
# For a hybrid: the least that holds the three blocks of the prefix-cache scenario.
SHORT_BLOCKS = {"block_size": 128, "max_model_len": 400} if control.is_active() else {}


def rank_environment():
    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    # torch's store would ask the name server what its own loopback address is called.
    settings["RES_OPTIONS"] = "attempts:0"
    # A simulated device survives a fork, and that saves each process its imports.
    return settings | ({"VLLM_WORKER_MULTIPROC_METHOD": "fork"} if control.is_active() else {})


class RanksHost(host.Host):
    def __init__(self, arguments, at_start):
        os.environ.update(rank_environment())
        self._folder = Path(arguments["model"]).parent
        super().__init__(arguments | {"worker_extension_cls": rank_watch.EXTENSION}, ())

    def facts(self):
        return {"report": self.report(), "block_size": self.scheduler.block_size}

    def run(self, asks, during):
        assert self.llm.reset_prefix_cache(), "the last run left blocks in use"
        run = Run([Reply(ask) for ask in asks])
        here = [each for each in during if getattr(each, "func", each) in ON_THE_SCHEDULER]

        def call(method, *args):
            self.llm.collective_rpc(method, args=args)

        with ExitStack() as stack:
            for condition in here:
                stack.enter_context(condition(self))
            there = [each for each in during if each not in here]
            _, ranks = rank_watch.watch(call, self._folder, there, lambda: self._serve(run.replies))
        return rank_watch.merge(run, ranks, lambda request_id: int(request_id.partition("-")[0]))


class TensorParallelEngine(Engine):
    host_class = RanksHost
