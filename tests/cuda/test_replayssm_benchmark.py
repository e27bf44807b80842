"""benchmarks/replayssm.py runs, and its two sides compute the same step."""

import os
import re
import subprocess
import sys

import pytest
import torch


@pytest.mark.extended
def test_both_sides_agree_at_each_width(pytestconfig):
    on_gpu = torch.cuda.is_available()
    sizes = ["--requests=2", "--depths=0,2,5", f"--heads=1,2,{128 if on_gpu else 64}"]
    said = subprocess.check_output(
        [sys.executable, "benchmarks/replayssm.py", *sizes],
        env=os.environ | {"TRITON_INTERPRET": "0" if on_gpu else "1"},
        cwd=pytestconfig.rootpath,
        text=True,
    )
    errors = [float(each) for each in re.findall(r"error (\S+)", said)]
    assert len(errors) == 3 and all(error < 0.02 for error in errors), said
