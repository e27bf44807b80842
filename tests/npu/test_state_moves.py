"""Our kernels that move recurrent states between blocks do what vLLM's own do."""

import pytest
import torch
from vllm.platforms import current_platform
from vllm.triton_utils import dispatcher
from vllm.v1.worker import mamba_utils

from tests.npu.moves import Moves
from vllm_accel.simulator import control

pytestmark = pytest.mark.skipif(
    not control.is_active(), reason="vLLM's kernels are the reference, and a chip cannot run them"
)
REPLACED = ("preprocess_mamba_align_fused_kernel", "postprocess_mamba_fused_kernel")


def test_a_step_leaves_what_vllms_kernels_leave(monkeypatch):
    current_platform.register_triton_kernel_overrides()
    ours, theirs = Moves(0), Moves(0)
    before = ours.snapshot()
    ours.step()
    monkeypatch.delenv("VLLM_ACCEL_SIM_TRITON_LOG", raising=False)  # these need not lower
    for name in REPLACED:
        stock, _ = dispatcher._registry[f"{mamba_utils.__name__}.{name}"]
        monkeypatch.setattr(mamba_utils, name, stock)
    theirs.step()

    for name, tensor in theirs.snapshot().items():
        assert torch.equal(ours.snapshot()[name], tensor), name
        assert not torch.equal(before[name], tensor), f"this step did not change {name}"
