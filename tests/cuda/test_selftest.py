"""The CUDA checks of `vllm-accel selftest`. tests/npu runs those that all devices share."""

import pytest
import torch

from vllm_accel.selftest.registry import find_checks

CHECKS = {check.description.name: check for check in find_checks(["vllm_accel.selftest.cuda"])}


@pytest.mark.parametrize("name", CHECKS)
def test_the_check_passes(where, name):
    if where.type == "cpu" and not name.startswith("fused_pass"):
        pytest.skip("too many programs for the interpreter; the tests beside this one have fewer")
    with torch.inference_mode():
        CHECKS[name].run(where)
