"""vLLM's profiling calls reach torch_npu's profiler.

Its recorder needs the driver, so a stand-in takes its place. `selftest` checks the real one.
"""

from types import SimpleNamespace

import pytest
from torch_npu.profiler import ProfilerActivity, profiler_interface
from vllm.config import ProfilerConfig
from vllm.distributed import utils

from vllm_accel.worker.v2.worker import AccelWorker


@pytest.fixture
def events(monkeypatch):
    events = []
    stand_ins = {
        "_start_profiler": lambda config, activities: events.append(activities),
        "_stop_profiler": lambda: events.append("stop"),
        "_get_syscnt_enable": lambda: False,
    }
    for name in ("_init_profiler", "_warmup_profiler", "_finalize_profiler"):
        stand_ins[name] = lambda *_: None
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(profiler_interface, name, stand_in)
    monkeypatch.setattr(utils, "get_worker_rank_suffix", lambda global_rank: "rank0")
    return events


@pytest.fixture
def profile(backend, tmp_path, events):
    """Profiles six steps of a worker that has only what profiling needs."""

    def profile(*prefixes, **settings):
        config = ProfilerConfig(profiler="torch", torch_profiler_dir=str(tmp_path), **settings)
        worker = SimpleNamespace(backend=backend, profiler_config=config, rank=0, profiler=None)
        AccelWorker._validate_profiler_config(worker)
        for prefix in prefixes:
            AccelWorker.profile(worker, True, prefix)
            for step in range(6):
                worker.profiler.step()
                with worker.profiler.annotate_context_manager("step"):
                    events.append(step)
            AccelWorker.profile(worker, False)

    return profile


def test_each_session_gets_a_folder_under_its_prefix(profile, events, tmp_path):
    profile("first", "second")
    assert events == [{ProfilerActivity.CPU, ProfilerActivity.NPU}, *range(6), "stop"] * 2
    for prefix in ("first", "second"):
        assert len(list(tmp_path.glob(f"{prefix}_rank0_*_ascend_pt/profiler_info*.json"))) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"wait_iterations": 2, "warmup_iterations": 1, "active_iterations": 2},
        {"wait_iterations": 2, "warmup_iterations": 1, "max_iterations": 2},
        {"delay_iterations": 3, "max_iterations": 2},
    ],
)
def test_only_the_steps_that_were_asked_for_are_recorded(profile, events, settings):
    profile(None, torch_profiler_activities=["PrivateUse1"], **settings)
    assert events == [0, 1, {ProfilerActivity.NPU}, 2, 3, "stop", 4, 5]
