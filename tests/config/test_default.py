"""A bundled MTP drafter is on by default, unless that would break a command or cost much."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.config import posed_gpu
from tests.config.checkpoints import LFS_POINTER, QWEN_9B, QWEN_9B_TENSORS, cached_repository, write
from vllm_accel.config.capacity import GIB, MIB, Capacity

RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
# With these, the 9B has room to draft by default even with a state for each draft.
FEW_REQUESTS = "--max-num-seqs=64"
STATES = "--no-use-replayssm"
SETTINGS = [
    *(f"--max-num-batched-tokens={n} --max-num-seqs=1" for n in (1, 2, 3, 6, 7)),
    *(f"--max-model-len={n}" for n in (1, 2, 3, 7, -1)),
    "--max-num-seqs=1 --max-model-len=5",
    "--max-num-scheduled-tokens=2",
    "--no-enable-chunked-prefill --no-enable-prefix-caching",
    "--kv-cache-memory-bytes=64M",
    "--num-gpu-blocks-override=8",
    "--gpu-memory-utilization=0.2",
    "--kv-cache-dtype=fp8",
    "--quantization=fp8",
    "--block-size=32",
    "--dtype=float16",
    "--load-format=dummy",
    "--load-format=sharded_state",
    "--model-impl=transformers",
    "--runner=pooling",
    "-tp=2",
    "-pp=2",
    "-dp=2",
    "-tp=8 -dcp=2",
    "--distributed-executor-backend=external_launcher",
    "--enforce-eager",
    "-O0",
    "-cc.cudagraph_mode=PIECEWISE",
    "-cc.cudagraph_mode=FULL_DECODE_ONLY",
    "--cudagraph-capture-sizes 1 2 4",
    "--max-cudagraph-capture-size=2",
    '-cc={"decode_cudagraph_capture_request_sizes":[1,1024]}',
    "--no-async-scheduling",
    "--scheduling-policy=priority",
    "--kv-sharing-fast-prefill",
    "--kv-offloading-size=1",
    "--use-replayssm",
    "--replayssm-buffer-len=1",
    "--replayssm-buffer-len=64",
    "--mamba-backend=flashinfer",
    "--enable-lora",
    "--enable-sleep-mode",
    "--enable-prompt-embeds",
    "--attention-backend=TRITON_ATTN",
    '--hf-overrides={"max_position_embeddings":65536}',
    '--watermark-config={"key":1}',
    "--worker-cls=my.Worker",
    "--scheduler-cls=my.Scheduler",
]


def check_default_takes_nothing(build, model, flags):
    flags = [FEW_REQUESTS, *flags]
    default = build(model, *flags, env=RANK)
    plain = build(model, *flags, env=RANK, method="none")
    if plain.error is None:
        assert default.error is None, (flags, default.error)
        for limit in ("max_model_len", "max_num_seqs"):
            assert default.facts[limit] == plain.facts[limit], flags
    return plain.error is None


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.lists(st.sampled_from(SETTINGS), min_size=1, max_size=3, unique=True))
def test_what_builds_with_none_builds_with_no_flag(build, qwen, chosen):
    check_default_takes_nothing(build, qwen, " ".join(chosen).split())


@pytest.mark.extended
def test_each_flag_that_builds_with_none_builds_without(build, posed, qwen):
    lines = [*SETTINGS, *posed.submit(posed_gpu.switches).result()]
    built = [line for line in lines if check_default_takes_nothing(build, qwen, line.split())]
    assert len(built) > 0.7 * len(lines), set(lines) - set(built)


@pytest.mark.parametrize(
    ("flags", "ceiling", "said"),
    [
        ([], 5, "2 x 60 MiB in place of 2 x 54, so about 314 requests"),
        (["--no-enable-prefix-caching"], 5, "1 x 60 MiB in place of 1 x 50"),
        ([STATES, "--max-num-seqs=64"], 5, "7 x 54 MiB in place of 2 x 54"),
        ([STATES, "--max-num-seqs=256"], 2, "4 x 54 MiB"),
        ([STATES, "--max-num-seqs=256", "--no-enable-prefix-caching"], 3, "in place of 1 x 50"),
        ([STATES, "--max-num-seqs=64", "--kv-cache-memory-bytes=18G"], 3, "about 54 requests"),
        (["--max-num-batched-tokens=6", "--max-num-seqs=2"], 4, "ceiling 4"),
    ],
)
def test_the_ceiling_follows_the_memory_and_is_announced(build, qwen, flags, ceiling, said):
    built = build(qwen, *flags)
    assert built.depths[-1:] == [ceiling], built.error or built.log
    assert built.facts["options"].auto_depth
    assert said in built.log and '{"method": "none"}' in built.log, built.log


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--enable-lora"], "with LoRA"),
        (["--distributed-executor-backend=external_launcher"], "with an external launcher"),
        (["--max-num-batched-tokens=2", "--max-num-seqs=1"], "so low a --max-num-batched-tokens"),
        (["--kv-cache-memory-bytes=1200M"], "might not fit"),
        ([STATES], "with even one draft"),
    ],
)
def test_the_default_stays_off_and_says_why(build, qwen, flags, reason):
    built = build(qwen, *flags, env=RANK)
    assert (built.error, built.method) == (None, None) and reason in built.log, built


def test_none_turns_it_off(build, qwen):
    assert build(qwen, FEW_REQUESTS, method="none").depths == [0]


def test_auto_on_little_memory_keeps_one_draft(build, qwen):
    built = build(qwen, "--gpu-memory-utilization=0.3", method="auto")
    assert built.depths == [0, 1] and "chosen from the memory" in built.log


@pytest.mark.parametrize("pointer", [False, True])
def test_without_the_tensors_there_is_no_default(build, tmp_path, pointer):
    write(tmp_path, QWEN_9B, {"lm_head.weight": (1,)})
    if pointer:
        (tmp_path / "model.safetensors").write_text(LFS_POINTER)
    built = build(tmp_path, FEW_REQUESTS, "--load-format=dummy")
    assert (built.error, built.method) == (None, None)


def test_a_sharded_checkpoint_in_the_hubs_cache_gets_the_default_offline(build, tmp_path):
    folder = write(cached_repository(tmp_path, "a/sharded"), QWEN_9B, QWEN_9B_TENSORS)
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    built = build("a/sharded", FEW_REQUESTS, env={"HF_HUB_CACHE": str(tmp_path)})
    assert built.method == "mtp", built.error or built.log


@pytest.mark.parametrize(
    ("cache", "ceiling", "served"), [(20.95, 0, 154), (18.0, 1, 84), (51.0, 3, 165)]
)
def test_the_estimate_is_near_what_a_full_server_held(build, qwen, cache, ceiling, served):
    """`served` is the mean requests in a step of the 9B on an H200, with this many GiB of cache."""
    # The log gives the estimate only for the ceiling that it chose, and fewer requests raise that.
    flags = [f"--kv-cache-memory-bytes={int(cache * GIB)}", "--max-num-seqs=200", STATES]
    built = build(qwen, *flags, method="auto")
    assert built.depths[-1] == max(ceiling, 1)
    estimates = re.search(r"about (\d+) requests .* against (\d+)", built.log)
    assert int(estimates[1 if ceiling else 2]) == pytest.approx(served, rel=0.1)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 200),
    st.integers(1, 200),
    st.integers(1, 2048),
    st.integers(8, 2**18),
    st.booleans(),
)
def test_the_ceiling_is_the_deepest_that_keeps_three_quarters(cache, state, seqs, length, ring):
    sizes = [state * MIB * (1 + ceiling / 20 if ring else 1) for ceiling in range(6)]
    counts = [2] * 6 if ring else range(2, 8)
    capacity = Capacity(cache * GIB, GIB, sizes, counts, 2**15, 1.125, seqs, length)
    ceiling, wanted = capacity.ceiling(5), 0.75 * capacity.requests(0)
    if ceiling:
        assert capacity.requests(ceiling, length) >= 1 and capacity.requests(ceiling) >= wanted
    if ceiling < 5 and capacity.requests(ceiling + 1, length):
        assert capacity.requests(ceiling + 1) < wanted
