"""The simulator's own tests: `vllm-accel simulate --devices 2 -- pytest tests/simulator`.

A plain `pytest` runs only those that start their own processes.
"""

import pytest

from vllm_accel.simulator import control

collect_ignore_glob = [] if control.is_active() else ["test_device_*.py"]


@pytest.fixture
def lazy():
    with control.configured(lazy=True):
        yield


@pytest.fixture
def since():
    """Call it for what the simulator has counted since the test began, or since the last call."""
    readings = [control.counters()]

    def difference():
        readings.append(control.counters())
        return readings[-1] - readings[-2]

    return difference


@pytest.fixture(autouse=True)
def keep_test_kernels_out_of_the_launch_log(monkeypatch):
    monkeypatch.delenv("VLLM_ACCEL_SIM_TRITON_LOG", raising=False)
