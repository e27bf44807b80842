"""What a failed start says, and how it reaches the process that the user started."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from vllm_accel.backends.base import Capabilities
from vllm_accel.compilation.shortage import shortage_explained
from vllm_accel.errors import AccelError
from vllm_accel.platform import relay

OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB"
WORKER = """
import logging, sys
from vllm_accel import errors
from vllm_accel.platform import relay
relay.send_logged_errors()
for message in sys.argv[2:]:
    try:
        try:
            raise getattr(errors, sys.argv[1], ValueError)(message)
        finally:
            raise RuntimeError("the teardown failed too")
    except Exception:
        logging.getLogger("vllm.v1.engine.core").exception("EngineCore failed to start.")
"""


def cache(blocks=None, size=None):
    return SimpleNamespace(
        num_gpu_blocks_override=blocks,
        kv_cache_memory_bytes=size,
        resolved_gpu_memory_utilization=0.9,
    )


@pytest.mark.parametrize(
    ("given", "first_cure"),
    [
        (None, "--max-num-seqs"),
        (cache(), r"--gpu-memory-utilization \(now 0.9\), or else --max-num-seqs"),
        (cache(size=64), r"--kv-cache-memory-bytes \(now 64\)"),
        (cache(blocks=7, size=64), r"--num-gpu-blocks-override \(now 7\)"),
    ],
)
def test_the_cure_is_the_setting_that_sized_the_cache(given, first_cure):
    with (
        pytest.raises(AccelError, match=f"out of memory while capturing. Lower {first_cure}"),
        shortage_explained("capturing", Capabilities(), given),
    ):
        try:
            raise RuntimeError(OUT_OF_MEMORY)
        finally:
            raise RuntimeError("operation failed due to a previous error during capture")


def test_other_errors_pass_unchanged():
    with pytest.raises(KeyError), shortage_explained("capturing", Capabilities()):
        raise KeyError(207008)  # an NPU's code, and this is no NPU


def fail_to_start(kind, *messages):
    with relay.receiving():
        subprocess.run([sys.executable, "-c", WORKER, kind, *messages], check=True)
        raise RuntimeError("Engine core initialization failed.")


def test_a_workers_first_refusal_is_raised_in_the_front_end():
    before = dict(os.environ)
    with pytest.raises(AccelError) as caught:
        fail_to_start("AccelError", 'Pass "é".\nOr else.', "A later one.")
    assert str(caught.value) == 'Pass "é".\nOr else.'
    assert os.environ == before


def test_other_failures_keep_vllms_error():
    with pytest.raises(RuntimeError, match="initialization failed"):
        fail_to_start("ValueError", "not ours")
