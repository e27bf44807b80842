"""Runs stock's sides on vLLM's real config, cache planner and scheduler, with no model.

Takes the arguments of `vllm-accel bench`, and prints a JSON line for each side. The platform poses
as a Hopper card. With VLLM_PLUGINS=accel it builds the configuration of our sides instead.
"""

import argparse
import json
import os
import random
import tempfile
from itertools import chain
from pathlib import Path

import torch

from vllm_accel.compat.posed_gpu import stub_cuda_libraries

stub_cuda_libraries()

import vllm.platforms  # noqa: E402
from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402


class Hopper(NonNvmlCudaPlatform):
    get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
    get_device_name = classmethod(lambda *_: "NVIDIA H200")
    get_device_total_memory = classmethod(lambda *_: 139 << 30)
    import_kernels = classmethod(lambda _: None)


vllm.platforms._current_platform = Hopper()
if OURS := os.environ["VLLM_PLUGINS"] == "accel":
    from vllm_accel.platform.cuda import AccelCudaPlatform

    vllm.platforms._current_platform = type("OurHopper", (AccelCudaPlatform, Hopper), {})()

from vllm import EngineArgs, LLMEngine, SamplingParams  # noqa: E402
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402
from vllm.v1.core.single_type_kv_cache_manager import (  # noqa: E402
    FullAttentionManager,
    MambaManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec  # noqa: E402
from vllm.v1.outputs import ModelRunnerOutput  # noqa: E402
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase  # noqa: E402

from vllm_accel.bench.plan import plan_sides  # noqa: E402
from vllm_accel.bench.suites import read_config  # noqa: E402
from vllm_accel.cli.bench import add_arguments  # noqa: E402


class HollowWorker(WorkerBase):
    """Accepts drafts at the synthetic rates."""

    def init_device(self):
        self.draws, self.prompt_left = random.Random(0), {}

    def load_model(self, **_):
        pass

    def initialize_from_config(self, kv_cache_config):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(language_model=0, encoder=0)

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def get_kv_cache_layer_configs(self):
        c, cache = self.model_config.hf_text_config, self.cache_config
        depth = self.vllm_config.num_speculative_tokens
        kinds = list(getattr(c, "layer_types", None) or ["full_attention"] * c.num_hidden_layers)
        heads = {"num_kv_heads": c.num_key_value_heads, "head_size": c.head_dim}
        configs = {}
        if self.model_config.is_hybrid:
            shapes = MambaStateShapeCalculator.gated_delta_net_state_shape(
                *(1, c.linear_num_key_heads, c.linear_num_value_heads, c.linear_key_head_dim),
                *(c.linear_value_head_dim, c.linear_conv_kernel_dim, depth),
            )
            state = {"shapes": shapes, "dtypes": (torch.bfloat16, torch.float32)}
            # The platform does this with the attention backend at hand.
            page = AttentionSpec(block_size=16, dtype=torch.bfloat16, **heads).page_size_bytes
            pages = -(-MambaSpec(block_size=1, **state).page_size_bytes // page)
            cache.block_size = cache.mamba_block_size = 16 * pages
            configs["linear_attention"] = MambaManager.layer_config(
                MambaSpec(block_size=cache.block_size, page_size_padded=pages * page, **state),
                enable_prefix_caching=cache.enable_prefix_caching,
                num_speculative_blocks=depth,
                num_prefill_checkpoint_blocks=1,
                prefill_checkpoint_alignment=16,
            )
        spec = AttentionSpec(block_size=cache.block_size, dtype=torch.bfloat16, **heads)
        configs["full_attention"] = FullAttentionManager.layer_config(spec)
        if depth and self.speculative_config.method in ("dflash", "dspark"):
            drafter = self.speculative_config.draft_model_config.hf_config
            kinds += ["full_attention"] * drafter.num_hidden_layers
        elif depth:
            kinds.append("full_attention")
        return {f"layers.{index}.attn": configs[kind] for index, kind in enumerate(kinds)}

    def execute_model(self, step):
        names, sampled = list(step.num_scheduled_tokens), []
        for new in step.scheduled_new_reqs:
            self.prompt_left[new.req_id] = len(new.prompt_token_ids) - new.num_computed_tokens
        for name, count in step.num_scheduled_tokens.items():
            self.prompt_left[name] -= count
            accepted = 0
            if drafts := step.scheduled_spec_decode_tokens.get(name):
                rates, draw = (
                    self.speculative_config.synthetic_acceptance_rates or (),
                    self.draws.random(),
                )
                accepted = sum(draw < rate for rate in rates[: len(drafts)])
            sampled.append([5] * (1 + accepted) if self.prompt_left[name] <= 0 else [])
        self.output = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
        return None if names else self.output

    def sample_tokens(self, grammar_output):
        return self.output


def serve(engine, turn, load):
    """Hold `load` requests in flight. Gives the most that ran at once, and the preemptions."""
    scheduler = engine.engine_core.engine_core.scheduler
    waiting = list(chain(turn.lead_in, turn.measured))[::-1]
    most = preemptions = 0
    while waiting or engine.has_unfinished_requests():
        while waiting and engine.get_num_unfinished_requests() < load:
            body = waiting.pop().body
            params = SamplingParams(max_tokens=body["max_tokens"], ignore_eos=True)
            engine.add_request(str(body["seed"]), {"prompt_token_ids": body["prompt"]}, params)
        engine.step()
        most = max(most, len(scheduler.running))
        preemptions += sum(request.num_preemptions for request in scheduler.waiting)
    return {"load": load, "most": most, "preemptions": preemptions}


def main(scratch):
    options = argparse.ArgumentParser()
    add_arguments(options)
    sides, checkpoints = plan_sides(options.parse_args(), "cuda", scratch)
    for folder, (source, widened) in checkpoints.items():
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(widened or read_config(source)))
        (folder / "unread.bin").touch()  # a drafter with no weight files is refused
    # vLLM would start a process, and import itself again, for each architecture.
    registry._run_in_subprocess = lambda inspect: inspect()
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    for side in sides:
        if (side.role == "ours") != OURS:
            continue
        flags = [f"--model={side.suite.model}", *side.arguments]
        flags += [] if OURS else ["--worker-cls=__main__.HollowWorker"]
        arguments, cells = EngineArgs.from_cli_args(parser.parse_args(flags)), []
        if OURS or not side.suite.synthetic:
            config = arguments.create_engine_config()
        else:
            engine, traffic = LLMEngine.from_engine_args(arguments), side.suite.traffic
            config = engine.vllm_config
            cells = [serve(engine, traffic.turn(case, 0), case.load) for case in traffic.cases]
        graphs = config.compilation_config
        found = {
            "side": side.label,
            "depth": config.num_speculative_tokens,
            "decode_graphs": graphs.decode_cudagraph_capture_request_sizes,
            "graph_tokens": graphs.max_cudagraph_capture_size,
            "quantization": config.model_config.quantization,
            "cells": cells,
        }
        print("RESULT", json.dumps(found), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
