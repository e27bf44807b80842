"""Every Triton kernel that the NPU launches gets through Huawei's compiler."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction
from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

from tests.ascend.sampling import sample_every_way
from tests.ascend.toolchain import lower
from vllm_accel.backends.npu import kernels
from vllm_accel.simulator.triton_launch import describe_launch

# SmolLM2, Llama 3, Qwen3 and Qwen3.5.
VOCAB_SIZES = (49_152, 128_256, 151_936, 248_320)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@contextmanager
def recording():
    """Collect the distinct launches, and run none."""
    launches = []

    def record(kernel, /, *args, grid, warmup, **kwargs):
        if (launch := describe_launch(kernel.fn, args, kwargs)) not in launches:
            launches.append(launch)

    with patch.object(InterpretedFunction, "run", record):
        yield launches


def assert_all_lower(launches, load_masks=False):
    failures = [
        f"{launch['module']}.{launch['name']} {launch['args']}\n{why}"
        for launch, why in zip(launches, lower(launches, load_masks), strict=True)
        if why
    ]
    assert not failures, "\n\n".join(failures)


def record_sampling(device, vocab_sizes, dtypes=DTYPES):
    with recording() as launches:
        for vocab_size in vocab_sizes:
            for dtype in dtypes:
                sample_every_way(vocab_size, dtype, device)
    return launches


@pytest.fixture(scope="module")
def sampling_launches(device):
    return record_sampling(device, VOCAB_SIZES[-1:], DTYPES[:1])


def test_sampling_lowers_at_the_largest_vocabulary(sampling_launches):
    assert_all_lower(sampling_launches, load_masks=True)


@pytest.mark.extended
def test_sampling_lowers_there_in_the_other_dtypes(device):
    assert_all_lower(record_sampling(device, VOCAB_SIZES[-1:], DTYPES[1:]), load_masks=True)


@pytest.mark.extended
def test_sampling_lowers_at_the_other_vocabularies(device):
    assert_all_lower(record_sampling(device, VOCAB_SIZES[:-1]), load_masks=True)


def test_that_check_reaches_each_of_our_kernels(sampling_launches):
    modules = [kernels.acceptance, kernels.masks, kernels.recovery, kernels.thinking]
    ours = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert ours and ours <= {launch["name"] for launch in sampling_launches}


@pytest.mark.parametrize("variants", ["one", pytest.param("all", marks=pytest.mark.extended)])
def test_all_that_the_engines_launched_lowers(device, variants):
    """Most kernels are launched with several sets of types and constants."""
    if not (log := os.environ.get("VLLM_ACCEL_ENGINE_LAUNCHES")):
        pytest.skip("the Makefile records the launches, and sets VLLM_ACCEL_ENGINE_LAUNCHES")
    launches = [json.loads(line) for line in sorted(set(Path(log).read_text().splitlines()))]
    # Tests launch kernels of their own as well.
    launches = [x for x in launches if x["module"].startswith(("vllm.", "vllm_accel."))]
    modules = " ".join({launch["module"] for launch in launches})
    for part in ("block_table", "input_batch", "speculator", "round.kernels"):
        assert part in modules, f"no engine in {log} launched a kernel of {part}"
    if variants == "one":
        launches = list({(x["module"], x["name"]): x for x in launches}.values())
    assert_all_lower(launches)


def test_a_grid_may_exceed_the_devices_limit(device):
    rows, graph = 512, torch.npu.NPUGraph()  # 124,416 programs
    logits = torch.zeros(1, VOCAB_SIZES[-1], device=device).expand(rows, -1)
    zeros = torch.zeros(rows, dtype=torch.int64, device=device)
    temperature = torch.ones(1, device=device)
    with torch.npu.graph(graph):  # The simulator judges the launch, and need not run it.
        tokens = gumbel_sample(logits, zeros, temperature, zeros, zeros, False, False)
    assert tokens.shape == (rows,)


def test_start_up_prepares_nothing_for_vllms_top_k_kernels(device):
    with patch.object(topk_topp_triton, "_filter_warmup") as warm_up:
        topk_topp_sampler.register_top_k_top_p_warmups()
    warm_up.register_warmup.assert_not_called()
    topk_topp_triton.reserve_workspace(device, 8, VOCAB_SIZES[0])
    assert not topk_topp_triton._BUFFERS


@pytest.mark.extended
def test_the_check_fails_each_kernel_that_we_replace(device, stock):
    """When one of these starts to lower, its replacement can go."""
    expected = {
        "_apply_grammar_bitmask_kernel": "loses its mask",
        "_bias_kernel": "a load loses its mask",
        "_compact_sampling_mask_kernel": "ub overflow",
        "_fill_logprob_token_ids_kernel": "triton-adapter",
        "_gumbel_sample_kernel": "an unsigned shift is not masked",
        "_num_nans_kernel": "NoneType",
        "_penalties_kernel": "ub overflow",
        "_rejection_kernel": "uint64",
        "_thinking_budget_kernel": "triton-adapter",
        "_update_committed_marker_cache_kernel": "chained boolean",
    }
    with stock(hash_too=True), recording() as launches:
        sample_every_way(VOCAB_SIZES[0], torch.bfloat16, device)
        by_name = {launch["name"]: launch for launch in launches}
        by_name["_penalties_kernel"]["args"]["BLOCK_SIZE"] = ["const", 8192]
        reasons = lower([by_name[name] for name in expected], load_masks=True)
    for (name, symptom), why in zip(expected.items(), reasons, strict=True):
        assert symptom in str(why), name
