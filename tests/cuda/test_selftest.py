"""The CUDA checks of `vllm-accel selftest`. tests/npu runs those that all devices share."""

import pytest
import torch

from vllm_accel.selftest.registry import find_checks

CHECKS = {check.description.name: check for check in find_checks(["vllm_accel.selftest.cuda"])}


@pytest.mark.extended  # The interpreter takes a minute over their thousands of programs.
@pytest.mark.parametrize("name", CHECKS)
def test_the_check_passes(where, name):
    with torch.inference_mode():
        CHECKS[name].run(where)
