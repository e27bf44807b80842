"""Runs the driver on stock vLLM's real config, cache planner and scheduler, with no model.

Prints a JSON line for each side that the arguments choose. The platform poses as a Hopper card.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import torch

for library in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
    sys.modules[f"vllm.{library}"] = ModuleType(library)
for op in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
    setattr(torch.ops._C, f"cutlass_{op}", lambda capability: True)

import vllm.platforms  # noqa: E402
from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402


class Hopper(NonNvmlCudaPlatform):
    get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
    get_device_name = classmethod(lambda *_: "NVIDIA H200")
    get_device_total_memory = classmethod(lambda *_: 139 << 30)
    import_kernels = classmethod(lambda _: None)


vllm.platforms._current_platform = Hopper()

from vllm import EngineArgs  # noqa: E402
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402
from vllm.v1.core.single_type_kv_cache_manager import (  # noqa: E402
    FullAttentionManager,
    MambaManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec  # noqa: E402
from vllm.v1.outputs import ModelRunnerOutput  # noqa: E402
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase  # noqa: E402

from vllm_accel.bench.driver import Driver  # noqa: E402
from vllm_accel.bench.plan import plan_sides  # noqa: E402
from vllm_accel.bench.rounds import steady_rounds, summarise  # noqa: E402
from vllm_accel.cli.bench import add_arguments  # noqa: E402


class HollowWorker(WorkerBase):
    """Accepts drafts at the synthetic rates."""

    def init_device(self):
        self.draws, self.computed = random.Random(0), {}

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
        kinds += ["full_attention"] * (depth > 0)
        return {f"layers.{index}.attn": configs[kind] for index, kind in enumerate(kinds)}

    def execute_model(self, step):
        names, sampled = list(step.num_scheduled_tokens), []
        for name, count in step.num_scheduled_tokens.items():
            self.computed[name] = self.computed.get(name, 0) + count
            accepted = 0
            if drafts := step.scheduled_spec_decode_tokens.get(name):
                rates, draw = (
                    self.speculative_config.synthetic_acceptance_rates,
                    self.draws.random(),
                )
                accepted = sum(draw < rate for rate in rates[: len(drafts)])
            sampled.append([5] * (1 + accepted) if self.computed[name] >= 128 else [])
        self.output = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
        return None if names else self.output

    def sample_tokens(self, grammar_output):
        return self.output


def main(scratch):
    options = argparse.ArgumentParser()
    add_arguments(options)
    sides, heads = plan_sides(options.parse_args(), "cuda", scratch)
    for folder, shape in heads.items():
        shutil.copytree(shape, folder)
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    for side in sides:
        flags = [
            f"--model={side.suite.model}",
            *side.arguments,
            "--worker-cls=__main__.HollowWorker",
        ]
        arguments, cells = EngineArgs.from_cli_args(parser.parse_args(flags)), []
        if side.suite.synthetic:
            driver = Driver(arguments)
            config = driver._engine.vllm_config
            for load in side.suite.loads:
                passes = [driver.run(load, turn, side.suite.tokens, 0)[0] for turn in "ab"]
                turns = [steady_rounds(steps, load) for steps in passes]
                cell = summarise(turns, load, side.acceptance).model_dump()
                # Preemption would end the steady rounds before their pass.
                cell["held"] = all(steps[-1].requests == load for steps in passes)
                cells.append(cell)
        else:
            config = arguments.create_engine_config()
        graphs = config.compilation_config
        found = {
            "side": side.label,
            "depth": config.num_speculative_tokens,
            "decode_graphs": graphs.decode_cudagraph_capture_request_sizes,
            "graph_tokens": graphs.max_cudagraph_capture_size,
            "cells": cells,
        }
        print("RESULT", json.dumps(found), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
