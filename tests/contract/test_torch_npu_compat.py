"""Each patch that vLLM needs on the NPU. Needs an Ascend host or `vllm-accel simulate`.

The rotary patch is tested with the layers, in tests/npu.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from vllm_accel import compat
from vllm_accel.backends.base import current_backend

npu = pytest.importorskip("torch_npu").npu

ASCEND_PYTHON = Path(__file__).parents[2] / ".venv-ascend" / "bin" / "python"


@pytest.fixture(scope="module", autouse=True)
def patched():
    backend = current_backend()
    backend.set_up_process()
    backend.set_up_process()  # as for a second engine in one process
    backend.open_device(0)


def test_the_runner_uses_no_cuda_name_that_has_no_alias():
    import vllm

    root = Path(vllm.__file__).parent
    files = [*root.glob("v1/worker/gpu/**/*.py"), root / "compilation/breakable_cudagraph.py"]
    # Micro-batches need several devices.
    source = "".join(file.read_text() for file in files if file.name != "ubatch_utils.py")
    used = set(re.findall(r"torch\.cuda\.(\w+)", source))
    assert "CUDAGraph" in used
    for name in used - {"set_stream"}:
        alias = getattr(torch.cuda, name)
        assert getattr(alias, "func", alias).__module__.startswith(("torch_npu", "vllm_accel")), (
            name
        )


def test_vllm_follows_the_current_stream():
    from vllm.utils.torch_utils import current_stream

    outer, inner = current_stream(), torch.cuda.Stream()
    with torch.cuda.stream(inner):
        assert current_stream() == npu.current_stream() == inner
    assert current_stream() == npu.current_stream() == outer


def test_a_capture_gets_its_pool_and_stream():
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    stream, total = torch.cuda.Stream(), torch.zeros(1, device="npu")
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        assert torch.cuda.is_current_stream_capturing()
        assert torch.cuda.current_stream() == stream
        total += 1
    graph.replay()
    graph.replay()
    assert (total.item(), graph.pool()) == (2, pool)


def test_host_buffers_reach_the_device_as_copies():
    from vllm.v1.worker.gpu.buffer_utils import UvaBufferPool

    on_device = UvaBufferPool(4, torch.int32).copy_to_uva([3, 1, 4])
    assert (on_device.device.type, on_device.tolist()) == ("npu", [3, 1, 4])


def test_a_piecewise_graph_runs_its_breaks_eagerly():
    from vllm.compilation import breakable_cudagraph as piecewise
    from vllm.utils.torch_utils import weak_ref_tensors

    @piecewise.eager_break_during_capture
    def add_host_value(x):
        x += host_value

    x, host_value = torch.ones(1, device="npu"), 0
    with (
        torch.cuda.stream(torch.cuda.Stream()),
        piecewise.BreakableCUDAGraphCapture(torch.cuda.graph_pool_handle()) as graph,
    ):
        doubled = x * 2
        add_host_value(doubled)
        [result] = weak_ref_tensors([doubled * 10])
    npu.synchronize()
    host_value = 5
    graph.replay()
    assert (result.item(), graph.num_graphs) == (70, 2)


def test_finalizers_run_while_process_groups_exist(tmp_path):
    script = f"""
import weakref, torch, torch_npu
from vllm_accel import compat
compat.finalize_before_torch_npu_exits()
torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", world_size=1, rank=0)
weakref.finalize(torch, lambda: print("groups exist:", torch.distributed.is_initialized()))
"""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "groups exist: True" in output


@pytest.mark.skipif(not ASCEND_PYTHON.exists(), reason="needs triton-ascend: run `make setup`")
def test_vllms_triton_imports_work_over_triton_ascend():
    import vllm.triton_utils

    source = Path(vllm.triton_utils.__file__).read_text()
    imports = re.findall(r"^\s*((?:from|import) triton\b.*)", source, re.MULTILINE)
    assert any("gluon" in line for line in imports)
    script = ["from vllm_accel import compat", "compat.stand_in_for_gluon()", *imports]
    # A bare environment keeps the simulator, which needs torch, out of that process.
    environment = {"PYTHONPATH": str(Path(compat.__file__).parents[1])}
    subprocess.run([ASCEND_PYTHON, "-c", "\n".join(script)], env=environment, check=True)
