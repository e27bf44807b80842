"""Each patch that vLLM needs on the NPU. Needs an Ascend host or `vllm-accel simulate`.

The rotary patch is tested with the layers, in tests/npu.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from vllm_accel.backends.base import current_backend
from vllm_accel.compat import npu as npu_compat
from vllm_accel.errors import AccelError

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


def cache_views(raw, layout, kv_heads, block_size, page_size_padded=None, hybrid=False):
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheTensor, compute_layout_strides
    from vllm.v1.worker import utils

    from vllm_accel.backends.npu.attention import NpuAttentionBackend

    shape = {"num_kv_heads": kv_heads, "head_size": 64, "block_size": block_size}
    spec = AttentionSpec(**shape, dtype=torch.float16, page_size_padded=page_size_padded)
    spec = NpuAttentionBackend.customize_spec(spec)
    layout = NpuAttentionBackend.supported_kv_cache_layouts()[layout]
    tensor = KVCacheTensor(len(raw), ["a", "b"], *compute_layout_strides(spec, 3, 2, layout)[:2])
    config = SimpleNamespace(model_config=SimpleNamespace(is_hybrid=hybrid))
    with patch("vllm.config.vllm._current_vllm_config", config):
        return utils.create_kv_cache_views(raw, spec, 3, layout, tensor, kernel_block_size=128)


@pytest.mark.parametrize("layout", [0, 1])
def test_keys_and_values_are_contiguous_in_either_layout(layout):
    views = cache_views(torch.zeros(1 << 20, dtype=torch.int8), layout, 2, 128)
    assert [view.shape for view in views] == [(3, 2, 128, 128)] * 2
    assert all(half.is_contiguous() for view in views for half in view.unbind(1))


def test_groups_that_share_memory_agree_on_where_a_block_is():
    raw = torch.zeros(1 << 20, dtype=torch.int8)
    wide, narrow = cache_views(raw, 1, 2, 128), cache_views(raw, 1, 1, 256)
    wide[1][1] = 1
    # A block of 256 tokens is two of the kernel's.
    assert [block.eq(1).all().item() for block in narrow[1]] == [0, 0, 1, 1, 0, 0]
    assert sum(view.sum(dtype=torch.float32) for view in narrow) == wide[1][1].numel()


def test_a_hybrids_block_is_the_page_that_a_recurrent_layer_would_use():
    raw = torch.zeros(1 << 20, dtype=torch.int8)
    view, _ = cache_views(raw, 1, 1, 256, hybrid=True)
    view[2:4] = 1
    pages = raw[: view.nbytes].view(3, -1)
    assert pages.any(1).tolist() == [False, True, False]


def test_padded_pages_are_refused():
    with pytest.raises(AccelError, match="--disable-hybrid-kv-cache-manager"):
        cache_views(torch.zeros(1 << 20, dtype=torch.int8), 1, 1, 128, page_size_padded=49152)


@pytest.mark.extended
def test_finalizers_run_while_process_groups_exist(tmp_path):
    script = f"""
import weakref, torch, torch_npu
from vllm_accel.compat import npu as npu_compat
npu_compat.finalize_before_torch_npu_exits()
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
    script = [
        "from vllm_accel.compat import npu as npu_compat",
        "npu_compat.stand_in_for_gluon()",
        *imports,
    ]
    # A bare environment keeps the simulator, which needs torch, out of that process.
    environment = {"PYTHONPATH": str(Path(npu_compat.__file__).parents[2])}
    subprocess.run([ASCEND_PYTHON, "-c", "\n".join(script)], env=environment, check=True)
