"""One suite for every device. A module names its engine in `SETUP`, and its tests share it.

pytest tests/device --device cuda -n 12 --dist loadfile
vllm-accel simulate -- pytest tests/device --device simulator
"""

from typing import NamedTuple

import pytest

from vllm_accel.simulator import control

# These modules take under a minute each. Going last, they leave no core idle for long.
SHORT = ("auto", "depth_schedule", "eager_drafter", "mtp", "no_drafter", "piecewise")


class Device(NamedTuple):
    kind: str  # as `vllm serve --device` names it
    simulated: bool

    @property
    def environment(self):
        return {
            "VLLM_ACCEL_DEVICE": self.kind,
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
        }


def _kind(name):
    return "npu" if name == "simulator" else name


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") in SHORT)


def pytest_runtest_setup(item):
    name = item.config.getoption("--device")
    if name is None:
        pytest.skip("give --device, or run `make test-device DEVICE=cuda|npu|simulator`")
    for marker in item.iter_markers("only_on"):
        if not {name, _kind(name)}.intersection(marker.args):
            pytest.skip(f"only on {' or '.join(marker.args)}")
    if marker := item.get_closest_marker("devices"):
        import torch

        # A simulated server of more than two ranks is given a larger host of its own.
        needed = min(marker.args[0], 2) if name == "simulator" else marker.args[0]
        found = torch.get_device_module(_kind(name)).device_count()
        if 0 < found < needed:
            pytest.skip(f"needs {needed} devices, and this host shows {found}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A run that is cut short prints no summary, so failures also go to a file at once."""
    report = yield
    if report.failed and (folder := item.config.getoption("--engine-logs")):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"{item.path.stem}.failures.txt").open("a") as failures:
            print(report.nodeid, report.longreprtext, sep="\n", end="\n\n", file=failures)
    return report


@pytest.fixture(scope="session")
def device(pytestconfig):
    """A device that is missing fails each engine's start; it never skips."""
    import torch

    name = pytestconfig.getoption("--device")
    if control.is_active() != (name == "simulator"):
        pytest.fail("`--device simulator` and `vllm-accel simulate --` go together", pytrace=False)
    torch.set_num_threads(1)  # the reference models are tiny, and the engines need the cores
    return Device(_kind(name), control.is_active())


@pytest.fixture(scope="module")
def log(request, tmp_path_factory):
    folder = request.config.getoption("--engine-logs") or tmp_path_factory.mktemp("log")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{request.path.stem}.log"


@pytest.fixture(scope="module")
def engine(request, device, log, tmp_path_factory):
    from tests.device.kit.engine import Engine

    kind = getattr(request.module, "ENGINE", Engine)
    engine = kind(request.module.SETUP, device, tmp_path_factory.mktemp("models"), log)
    request.addfinalizer(engine.stop)
    engine.start()
    return engine
