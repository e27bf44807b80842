"""One engine in a process of its own, so that a crash or a hang costs one module only."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tests.device.kit import checks, conditions, doctor, host, processes
from tests.device.kit.checks import PIECEWISE, ROUND
from tests.device.kit.models import Models
from tests.device.kit.targets import Recipe
from vllm_accel.simulator import control

START_PATIENCE_S, RUN_PATIENCE_S = 900, 400


class EngineError(Exception):
    """The engine raised an error, crashed or hung."""


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    k: int = 0
    arguments: dict[str, Any] = field(default_factory=dict)  # of `vllm.LLM`
    speculation: dict[str, Any] = field(default_factory=dict)
    on_cuda: dict[str, Any] = field(default_factory=dict)  # further arguments
    steady: dict[str, str] = field(default_factory=ROUND.copy)  # how a steady step should run
    mixed: dict[str, str] = field(default_factory=PIECEWISE.copy)  # and a step with a prompt
    profile_memory: bool = False
    warm_up: bool = False  # on the simulator too
    auto: bool = False  # `method: auto`, held at its ceiling k unless a test says otherwise
    at_start: tuple = ()  # conditions under which the engine starts


class Engine:
    host_class = host.Host
    models_class = Models

    def __init__(self, setup, device, folder, log):
        self.setup, self.device, self.log = setup, device, log
        self.arguments = self._arguments(folder)
        self.max_num_seqs = self.arguments["max_num_seqs"]
        self.max_model_len = self.arguments["max_model_len"]
        self._folder, self._error = folder, None
        self._process = ProcessPoolExecutor(1, processes.context(device))

    def _arguments(self, folder):
        setup = self.setup
        arguments = {
            "model": str(folder / "target"),
            "max_num_seqs": 6,
            "max_model_len": 512,
            "max_num_batched_tokens": 128,
            "enable_prefix_caching": True,
            "jit_monitor_verbose": True,
            # Engines may start side by side on one GPU, so they do not size themselves by it.
            "kv_cache_memory_bytes": 512 << 20,
            "gpu_memory_utilization": 0.05,
            "num_gpu_blocks_override": 256,
        }
        if self.device.simulated and not setup.warm_up:  # the simulator compiles nothing
            arguments["kernel_config"] = {"enable_jit_warmup": False}
        if self.device.kind == "npu":  # larger blocks, and no neighbours
            arguments |= {"num_gpu_blocks_override": 32, "gpu_memory_utilization": 0.5}
            if setup.profile_memory:
                del arguments["kv_cache_memory_bytes"]
        else:
            arguments |= setup.on_cuda
        if method := setup.recipe.drafter:
            head = {} if method == "mtp" else {"model": str(folder / "head")}
            speculation = {"method": method, "num_speculative_tokens": setup.k, **head}
            speculation["lean_drafter"] = False  # The reference is the plain drafter.
            if setup.auto:
                speculation |= {"method": "auto", "lookup": False, "tree_nodes": 0}
            arguments["speculative_config"] = speculation | setup.speculation
        elif setup.k:
            method = "auto" if setup.auto else "lookup"
            speculation = {"method": method, "num_speculative_tokens": setup.k}
            arguments["speculative_config"] = speculation | setup.speculation
        return arguments | setup.arguments

    def start(self):
        prepared = self._process.submit(host.prepare, self.log, self.device.environment)
        samples_drafts = self.setup.speculation.get("draft_sample_method") == "probabilistic"
        self.models = self.models_class(self.setup.recipe, samples_drafts)
        self.models.save(self._folder)
        prepared.result()
        if self.device.simulated:
            self._process.submit(processes.shorten_start).result()
        at_start = [conditions.graph_memory_noted, *self.setup.at_start]
        if self.setup.profile_memory:
            at_start.append(conditions.graph_memory_profiled)
        self.facts = self._call(
            START_PATIENCE_S, host.start, self.arguments, at_start, self.host_class
        )
        self.block_size = self.facts["block_size"]
        self.graphs = self.facts["report"]["graphs"]

    def stop(self):
        try:
            if self._error is None and hasattr(self, "facts"):
                self._call(RUN_PATIENCE_S, host.stop)
        finally:
            for process in multiprocessing.active_children():
                process.kill()
            self._process.shutdown()
        if hasattr(self, "facts"):  # Last, so that a disagreement costs no test.
            doctor.check_agrees(self.facts["gains_by_doctor"], self.log)

    def check(self, asks, *during, steady=None):
        """Serve `asks` under the conditions `during`, and check the text, drafts and graphs.

        `steady` lists the ways in which steady steps must have run, if not the engine's usual.
        """
        if self.setup.auto:
            during = (partial(conditions.scripted_depths, [self.setup.k]), *during)
        logged = self.log.stat().st_size
        run = self._call(RUN_PATIENCE_S, host.run, asks, during)
        checks.check_run(self.models, run, steady or [self.setup.steady], self.setup.mixed)
        said = self.log.read_bytes()[logged:].decode(errors="replace").splitlines()
        late = [line for line in said if "JIT compilation during inference" in line]
        assert not late, "\n".join(["The warm-up missed a kernel:", *late])
        return run

    def _call(self, patience_s, function, *args):
        if self._error is not None:
            raise EngineError(f"An earlier test broke this engine: {self._error}")
        try:
            return self._process.submit(host.call, patience_s, function, *args).result()
        except Exception as error:
            self._error = f"{type(error).__name__}: {error}"
            lines = self.log.read_text(errors="replace").splitlines()
            tail = "\n".join(line[:300] for line in lines[-40:])
            raise EngineError(f"{self._error}\nThe end of {self.log}:\n{tail}") from error


def hybrid_setup(k, multimodal=False, auto=False, **arguments):
    """Qwen3.5. Its blocks grow until one holds a recurrent state, so it gets a longer context."""
    shape = {"heads": 8, "kv_heads": 4, "head_size": 256, "hidden_size": 256}
    limits = {"max_model_len": 800, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 256}
    if control.is_active():  # Each recurrent head of each layer is interpreted, token by token.
        shape |= {"heads": 2, "kv_heads": 1, "recurrent_layers": 2}
        shape |= {"recurrent_heads": (2, 2), "recurrent_head_size": 32}
        # As a real model's state would, this makes attention split each block.
        limits |= {"block_size": 256, "num_gpu_blocks_override": 64}
        sizes = {"decode_cudagraph_capture_request_sizes": [1, 2, 6]}
        limits["compilation_config"] = sizes | {"prefill_cudagraph_capture_token_sizes": [32, 256]}
    recipe = Recipe("qwen3_5_text", "mtp" if k else None, multimodal=multimodal, **shape)
    return Setup(recipe, k, limits | {"gdn_prefill_backend": "triton"} | arguments, auto=auto)


def hybrid_experts_setup(w8a8=False, auto=False, **changes):
    """Qwen3.5-MoE as it is published. The recurrent layers have tests of their own."""
    arguments = {"max_num_seqs": 3, "language_model_only": True}
    if control.is_active():
        sizes = {"decode_cudagraph_capture_request_sizes": [1, 2, 3]}
        sizes["prefill_cudagraph_capture_token_sizes"] = [32]
        arguments |= {"max_model_len": 96, "max_num_batched_tokens": 32}
        arguments["compilation_config"] = sizes
    dense = hybrid_setup(2, multimodal=True, auto=auto, **arguments)
    recipe = replace(dense.recipe, family="qwen3_5_moe_text", w8a8=w8a8, recurrent_layers=1)
    # FlashInfer's experts would compile for minutes.
    return replace(dense, recipe=recipe, on_cuda={"moe_backend": "triton"}, **changes)
